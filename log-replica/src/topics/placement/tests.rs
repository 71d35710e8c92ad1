use std::sync::Arc;

use log_core::LogId;

use super::*;
use crate::protocol::{ClusterId, ClusterRecord, CommitRule};
use crate::topics::{Change, Label, NameRecord, NodeEntry, Nodes, Settings, TopicId, admin};

struct Cluster {
    catalog: Catalog,
    nodes: Nodes,
    dead: Vec<u64>,
}

impl Cluster {
    fn new() -> Self {
        Self { catalog: Catalog::default(), nodes: Nodes::default(), dead: Vec::new() }
    }

    fn add(&mut self, id: u64, zone: Option<String>) {
        self.nodes.entries.insert(NodeId(id), NodeEntry { zone, ..NodeEntry::default() });
        self.catalog.apply(&Change::of_nodes(1, &self.nodes)).unwrap();
    }

    fn presence(&self) -> impl Fn(NodeId) -> Presence + use<> {
        let dead = self.dead.clone();
        move |id| if dead.contains(&id.0) { Presence::Gone } else { Presence::Up }
    }

    /// Stores a topic, with every move to its targets made.
    fn store(&mut self, topic: Topic) {
        for key in topic.logs() {
            let target = topic.target(key.index);
            let record = ClusterRecord::of_partition(
                ClusterId(1),
                LogId(1),
                target,
                CommitRule::Majority,
                None,
            );
            self.catalog.apply(&Change::of_log(key, 1, &record)).unwrap();
        }
        let name = topic.label.name.clone();
        let live = Some(Arc::new(Topic { founded: topic.label.partitions, ..topic }));
        self.catalog
            .apply(&Change::of_name(&name, 1, &NameRecord { live, tombstones: vec![] }))
            .unwrap();
    }

    fn create(&mut self, id: u64, partitions: u32, replicas: u32) {
        let (name, settings) = (format!("t{id}"), Settings::default());
        let label = Label { name, created: 0, revision: 1, partitions, replicas, settings };
        let record = admin::create(
            &self.catalog,
            self.presence(),
            NameRecord::default(),
            TopicId(id),
            label,
        );
        self.store(Topic::clone(&record.unwrap().live.unwrap()));
    }

    /// Makes moves until none is left. Returns how many replicas were copied.
    fn settle(&mut self) -> usize {
        let mut copied = 0;
        for _ in 0..200 {
            let plan = Placer::new(&self.catalog, self.presence()).plan();
            if plan.is_empty() {
                return copied;
            }
            for topic in plan {
                let old = self.catalog.topic(topic.id).unwrap();
                let gained = |(new, old): (&Vec<NodeId>, &Vec<NodeId>)| {
                    new.iter().filter(|id| !old.contains(id)).count()
                };
                copied += topic.targets.iter().zip(&old.targets).map(gained).sum::<usize>();
                self.store(topic);
            }
        }
        panic!("placement does not come to rest");
    }

    fn targets(&self) -> impl Iterator<Item = &Vec<NodeId>> {
        self.catalog.topics().flat_map(|topic| &topic.targets)
    }

    /// The difference between the most and the fewest that a live node has.
    fn gap(&self, counts: &Counts) -> usize {
        let live = || {
            self.nodes
                .entries
                .keys()
                .filter(|id| !self.dead.contains(&id.0))
                .map(|&id| of(counts, id))
        };
        live().max().unwrap() - live().min().unwrap()
    }
}

#[test]
fn any_cluster_comes_to_rest_evenly_spread() {
    for seed in 0..150 {
        let (mut rng, mut cluster) = (fastrand::Rng::with_seed(seed), Cluster::new());
        let nodes = rng.u64(4..7);
        (1..=nodes).for_each(|id| cluster.add(id, None));
        let replicas = rng.u32(2..4);
        (0..rng.u64(1..5)).for_each(|id| cluster.create(id, rng.u32(1..40), replicas));
        (0..rng.u64(0..3)).for_each(|id| cluster.add(10 + id, None));
        cluster.dead.extend(rng.bool().then(|| rng.u64(1..=nodes)));
        cluster.settle();

        assert!(cluster.targets().all(|target| target.len() == replicas as usize), "seed {seed}");
        assert!(cluster.targets().flatten().all(|id| !cluster.dead.contains(&id.0)), "seed {seed}");
        assert!(cluster.gap(&count(cluster.targets().flatten())) <= 1, "seed {seed}");
        assert!(
            cluster.gap(&count(cluster.targets().map(|target| &target[0]))) <= 1,
            "seed {seed}"
        );
        for topic in cluster.catalog.topics() {
            assert!(cluster.gap(&count(topic.targets.iter().flatten())) <= 1, "seed {seed}");
        }
    }
}

#[test]
fn a_new_node_takes_its_share_and_nothing_else_moves() {
    let mut cluster = Cluster::new();
    (1..=3).for_each(|id| cluster.add(id, None));
    cluster.create(0, 120, 3);
    assert_eq!(cluster.settle(), 0);
    cluster.add(4, None);
    let first = Placer::new(&cluster.catalog, cluster.presence()).plan();
    assert_eq!(of(&count(first[0].targets.iter().flatten()), NodeId(4)), MAX_INCOMING);
    assert_eq!(cluster.settle(), 90);
}

#[test]
fn replicas_go_to_different_zones_once_there_are_enough() {
    let mut cluster = Cluster::new();
    let zone = |id: u64| Some(format!("zone-{}", id / 10));
    [10, 11, 12, 20].into_iter().for_each(|id| cluster.add(id, zone(id)));
    cluster.create(0, 30, 3);
    assert!(cluster.targets().all(|target| target.contains(&NodeId(20))));
    cluster.add(30, zone(30));
    cluster.settle();
    for target in cluster.targets() {
        let zones: std::collections::BTreeSet<_> = target.iter().map(|id| id.0 / 10).collect();
        assert_eq!(zones.len(), 3, "{target:?}");
    }
}

#[test]
fn a_new_topic_cannot_take_the_id_of_another() {
    let mut cluster = Cluster::new();
    cluster.add(1, None);
    cluster.create(7, 1, 1);
    let label = Label { name: "mine".into(), ..cluster.catalog.named("t7").unwrap().label.clone() };
    let made = admin::create(
        &cluster.catalog,
        cluster.presence(),
        NameRecord::default(),
        TopicId(7),
        label,
    );
    assert!(made.unwrap_err().to_string().contains("another topic's"));
}
