//! Decides which nodes should hold each partition, and which of them should lead it.
//!
//! It is a pure function, and every step makes the spread strictly better, so it comes to rest. In
//! order of importance: enough replicas on nodes that stay, zones apart, each topic spread evenly,
//! all topics together spread evenly, and leaders spread evenly.

use std::collections::{BTreeMap, VecDeque};

use super::catalog::Catalog;
use super::records::Topic;
use crate::protocol::NodeId;

/// The most replicas on one node.
pub(super) const MAX_PER_NODE: usize = 20_000;

/// The most replicas that one node copies at a time.
const MAX_INCOMING: usize = 16;

/// The most chains of leader changes that one plan looks for, since each takes a pass over all.
const MAX_CHAINS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Up,
    /// Down for a moment, as in a restart. Nothing changes for it.
    Away,
    /// Down for longer. Moves no longer wait for it.
    Lost,
    /// Dead for so long that its replicas are rebuilt elsewhere.
    Gone,
}

struct Node {
    presence: Presence,
    /// Nodes without a zone each have their own.
    zone: Result<String, NodeId>,
    replicas: usize,
    leads: usize,
    incoming: usize,
}

/// Of one topic, how many replicas or leaders each node has.
type Counts = BTreeMap<NodeId, usize>;

fn count<'a>(ids: impl Iterator<Item = &'a NodeId>) -> Counts {
    let mut counts = Counts::new();
    ids.for_each(|&id| *counts.entry(id).or_default() += 1);
    counts
}

fn of(counts: &Counts, id: NodeId) -> usize {
    counts.get(&id).copied().unwrap_or(0)
}

fn shift(counts: &mut Counts, from: Option<NodeId>, to: Option<NodeId>) {
    from.into_iter().for_each(|id| _ = counts.entry(id).and_modify(|count| *count -= 1));
    to.into_iter().for_each(|id| *counts.entry(id).or_default() += 1);
}

pub(super) struct Placer<'a> {
    catalog: &'a Catalog,
    /// Those that stay.
    nodes: BTreeMap<NodeId, Node>,
}

impl<'a> Placer<'a> {
    pub fn new(catalog: &'a Catalog, presence: impl Fn(NodeId) -> Presence) -> Self {
        let staying = catalog.nodes.value.entries.iter().filter(|(_, entry)| !entry.is_leaving);
        let mut nodes: BTreeMap<_, _> = staying
            .map(|(&id, entry)| {
                let (presence, zone) = (presence(id), entry.zone.clone().ok_or(id));
                (id, Node { presence, zone, replicas: 0, leads: 0, incoming: 0 })
            })
            .collect();
        for topic in catalog.topics() {
            for (key, target) in topic.logs().zip(&topic.targets) {
                // One without a leader copies nothing, and must not keep others from it.
                let is_led = |owner| presence(owner) == Presence::Up;
                let record = catalog.logs.get(&key).map(|stored| &stored.record);
                let record = record.filter(|record| record.owner().is_some_and(is_led));
                for (place, &id) in target.iter().enumerate() {
                    let Some(node) = nodes.get_mut(&id) else { continue };
                    node.replicas += 1;
                    node.leads += usize::from(place == 0);
                    node.incoming += usize::from(record.is_some_and(|it| !it.is_voter(id)));
                }
            }
        }
        Self { catalog, nodes }
    }

    /// How many nodes stay, and how many of those are up.
    pub fn node_counts(&self) -> (usize, usize) {
        (self.nodes.len(), self.nodes.values().filter(|it| it.presence == Presence::Up).count())
    }

    pub fn replicas(&self) -> usize {
        self.nodes.values().map(|node| node.replicas).sum()
    }

    fn presence(&self, id: NodeId) -> Presence {
        self.nodes.get(&id).map_or(Presence::Gone, |node| node.presence)
    }

    /// How many of `others` share a zone with `id`.
    fn crowd(&self, id: NodeId, others: &[NodeId], without: Option<NodeId>) -> usize {
        let zone = |id| self.nodes.get(&id).map(|node| &node.zone);
        let others = others.iter().filter(|&&other| other != id && Some(other) != without);
        others.filter(|&&other| zone(other) == zone(id)).count()
    }

    /// Lower is a better home for one more replica.
    fn cost(
        &self,
        id: NodeId,
        target: &[NodeId],
        without: Option<NodeId>,
        topic: &Counts,
    ) -> [usize; 3] {
        let total = self.nodes.get(&id).map_or(usize::MAX, |node| node.replicas);
        [self.crowd(id, target, without), of(topic, id), total]
    }

    /// The best node that is up and is not in `target`, for the place of `without`.
    fn best(&self, target: &[NodeId], without: Option<NodeId>, topic: &Counts) -> Option<NodeId> {
        let fits = self.nodes.iter().filter(|(id, node)| {
            node.presence == Presence::Up && node.replicas < MAX_PER_NODE && !target.contains(id)
        });
        fits.map(|(&id, _)| id).min_by_key(|&id| self.cost(id, target, without, topic))
    }

    /// Takes `from` out of a target and puts `to` in, at its end.
    fn change(
        &mut self,
        target: &mut Vec<NodeId>,
        topic: &mut Counts,
        from: Option<NodeId>,
        to: Option<NodeId>,
    ) {
        let leader = target.first().copied();
        target.retain(|&id| Some(id) != from);
        target.extend(to);
        shift(topic, from, to);
        from.and_then(|id| self.nodes.get_mut(&id)).into_iter().for_each(|it| it.replicas -= 1);
        if let Some(node) = to.and_then(|id| self.nodes.get_mut(&id)) {
            (node.replicas, node.incoming) = (node.replicas + 1, node.incoming + 1);
        }
        self.move_lead(leader, target.first().copied());
    }

    fn move_lead(&mut self, from: Option<NodeId>, to: Option<NodeId>) {
        from.and_then(|id| self.nodes.get_mut(&id)).into_iter().for_each(|it| it.leads -= 1);
        to.and_then(|id| self.nodes.get_mut(&id)).into_iter().for_each(|it| it.leads += 1);
    }

    fn prefer(&mut self, target: &mut [NodeId], id: NodeId) {
        self.move_lead(target.first().copied(), Some(id));
        if let Some(place) = target.iter().position(|it| *it == id) {
            target[..=place].rotate_right(1);
        }
    }

    /// Gives targets to the partitions that have none. `None` if the nodes have no room.
    pub fn place_new(&mut self, topic: &mut Topic) -> Option<()> {
        let mut counts = count(topic.targets.iter().flatten());
        let mut leads = count(topic.targets.iter().filter_map(|target| target.first()));
        while topic.targets.len() < topic.label.partitions as usize {
            let mut target = Vec::<NodeId>::new();
            for _ in 0..topic.label.replicas {
                let down = self
                    .nodes
                    .iter()
                    .filter(|(id, node)| node.replicas < MAX_PER_NODE && !target.contains(id));
                let id = self.best(&target, None, &counts).or(down.map(|it| *it.0).next())?;
                self.change(&mut target, &mut counts, None, Some(id));
            }
            let first = *target.first()?;
            let leader = target.iter().copied().min_by_key(|id| {
                let node = &self.nodes[id];
                let others = node.leads - usize::from(*id == first);
                (node.presence != Presence::Up, of(&leads, *id), others)
            })?;
            self.prefer(&mut target, leader);
            // The second leads when the first dies, so one node's partitions go to several.
            let followers = target.len() - 1;
            target[1..].sort_unstable();
            target[1..].rotate_left(of(&leads, leader).checked_rem(followers).unwrap_or(0));
            shift(&mut leads, None, Some(leader));
            topic.targets.push(target);
        }
        Some(())
    }

    /// The topics whose targets should change now.
    pub fn plan(mut self) -> Vec<Topic> {
        let mut topics: Vec<Topic> = self.catalog.topics().map(|it| Topic::clone(it)).collect();
        // Repairs go first, since they share the limit on copying with the rest.
        for is_repair in [true, false] {
            for topic in &mut topics {
                let mut counts = count(topic.targets.iter().flatten());
                for index in 0..topic.founded.min(topic.targets.len() as u32) {
                    let step = match is_repair {
                        true => self.repair(topic, index, &counts),
                        false => self.balance(topic, index, &counts),
                    };
                    let has_room = |id| self.nodes[&id].incoming < MAX_INCOMING;
                    if let Some((from, to)) = step.filter(|(_, to)| to.is_none_or(has_room)) {
                        self.change(&mut topic.targets[index as usize], &mut counts, from, to);
                    }
                }
            }
        }
        self.spread_leaders(&mut topics);
        topics.retain(|topic| self.catalog.topic(topic.id).is_some_and(|old| **old != *topic));
        topics
    }

    /// The node to take out and the one to put in, to give a partition enough replicas that stay.
    fn repair(
        &self,
        topic: &Topic,
        index: u32,
        counts: &Counts,
    ) -> Option<(Option<NodeId>, Option<NodeId>)> {
        let (target, wanted) = (topic.target(index), topic.label.replicas as usize);
        let record = &self.catalog.logs.get(&topic.id.log(index))?.record;
        let is_moving = || record.members.keys().any(|id| !target.contains(id));
        let must_go = target.iter().copied().find(|&id| match self.presence(id) {
            Presence::Up | Presence::Away => false,
            Presence::Lost => !record.members.contains_key(&id) || is_moving(),
            Presence::Gone => true,
        });
        if target.len() > wanted {
            let rank = |&id: &NodeId| {
                (
                    self.presence(id) != Presence::Up,
                    !record.is_voter(id),
                    self.cost(id, target, None, counts),
                )
            };
            return Some((must_go.or(target.iter().copied().max_by_key(rank)), None));
        }
        if target.len() == wanted && must_go.is_none() {
            return None;
        }
        // Without a copy to move from, the partition would only be taken off the node that has it.
        let is_there = |id| self.presence(id) == Presence::Up || !self.nodes.contains_key(&id);
        if !record.seats().any(is_there) {
            return None;
        }
        let is_kept = |id: &NodeId| self.presence(*id) == Presence::Up && !target.contains(id);
        let from = must_go.filter(|_| target.len() == wanted);
        let to = record.seats().find(is_kept).or_else(|| self.best(target, from, counts))?;
        Some((from, Some(to)))
    }

    /// The move that improves the spread most, for a partition that is whole and at rest.
    fn balance(
        &self,
        topic: &Topic,
        index: u32,
        counts: &Counts,
    ) -> Option<(Option<NodeId>, Option<NodeId>)> {
        let target = topic.target(index);
        if !self.catalog.is_in_place(topic, index)
            || target.iter().any(|&id| self.presence(id) != Presence::Up)
        {
            return None;
        }
        let moves = target.iter().filter_map(|&from| {
            let to = self.best(target, Some(from), counts)?;
            let [crowd, in_topic, total] = self.cost(from, target, None, counts);
            // The cost of `from` is that of putting the replica back, once it has been taken out.
            let stay = [crowd, in_topic - 1, total - 1];
            (self.cost(to, target, Some(from), counts) < stay).then_some((stay, from, to))
        });
        moves.max().map(|(_, from, to)| (Some(from), Some(to)))
    }

    /// How many partitions a node is to lead, unless it is not to lead any more.
    fn leads(&self, id: NodeId) -> Option<usize> {
        self.nodes.get(&id).filter(|node| node.presence != Presence::Gone).map(|node| node.leads)
    }

    fn spread_leaders(&mut self, topics: &mut [Topic]) {
        // The first pass takes only the changes that also spread the topic's own leaders.
        for least_topic_gap in [1, isize::MIN] {
            for topic in topics.iter_mut() {
                let mut counts = count(topic.targets.iter().filter_map(|target| target.first()));
                for target in &mut topic.targets {
                    let Some((&from, others)) = target.split_first() else { continue };
                    let gains = others.iter().filter_map(|&to| {
                        let gap = self.leads(from)?.cast_signed() - self.leads(to)?.cast_signed();
                        let in_topic =
                            of(&counts, from).cast_signed() - of(&counts, to).cast_signed();
                        let helps =
                            gap >= 2 && in_topic >= least_topic_gap || gap == 1 && in_topic >= 2;
                        helps.then_some((gap, in_topic, to))
                    });
                    if let Some((.., to)) = gains.max() {
                        self.prefer(target, to);
                        shift(&mut counts, Some(from), Some(to));
                    }
                }
            }
        }
        for _ in 0..MAX_CHAINS {
            let Some(chain) = self.find_chain(topics) else { return };
            for (topic, index, to) in chain {
                self.prefer(&mut topics[topic].targets[index], to);
            }
        }
    }

    /// Partitions to pass on, each to the next node, from one that leads too many to one that leads
    /// too few. The two need share no partition.
    fn find_chain(&self, topics: &[Topic]) -> Option<Vec<(usize, usize, NodeId)>> {
        let all = || self.nodes.keys().filter_map(|&id| Some((self.leads(id)?, id)));
        let least = all().min()?.0;
        let sources: Vec<_> = all().filter(|(leads, _)| *leads >= least + 2).collect();
        sources.first()?;
        let mut edges = BTreeMap::<NodeId, BTreeMap<NodeId, (usize, usize)>>::new();
        for (number, topic) in topics.iter().enumerate() {
            for (index, target) in topic.targets.iter().enumerate() {
                let Some((&from, others)) = target.split_first() else { continue };
                edges
                    .entry(from)
                    .or_default()
                    .extend(others.iter().map(|&to| (to, (number, index))));
            }
        }
        sources.into_iter().find_map(|(most, source)| {
            let (mut chains, mut next) =
                (BTreeMap::from([(source, Vec::new())]), VecDeque::from([source]));
            while let Some(from) = next.pop_front() {
                for (&to, &(topic, index)) in edges.get(&from).into_iter().flatten() {
                    let Some(leads) = self.leads(to).filter(|_| !chains.contains_key(&to)) else {
                        continue;
                    };
                    let chain = [&chains[&from][..], &[(topic, index, to)]].concat();
                    if leads + 2 <= most {
                        return Some(chain);
                    }
                    chains.insert(to, chain);
                    next.push_back(to);
                }
            }
            None
        })
    }
}

#[cfg(all(test, feature = "net"))]
mod tests;
