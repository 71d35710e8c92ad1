//! Drives a coordinator as a node does, with one group and a log of its records.

mod classic;
mod consumer;
mod histories;
mod offsets;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use log_core::Epoch;

use super::*;
use crate::groups::{self, GroupCoordinator, MemberId, Now, Record, Snapshot};
use crate::protocol::RequestId;
use crate::topics::{LogKey, TopicId};

const GROUP: &str = "group";
const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(30);
const A: TopicId = TopicId(1);
const B: TopicId = TopicId(2);

type Outcome = Result<Reply, Code>;

struct Bench {
    coordinator: GroupCoordinator,
    elapsed: Duration,
    topics: BTreeMap<String, ListedTopic>,
    log: Vec<Record>,
    serial: u64,
    replies: BTreeMap<RequestId, Outcome>,
    /// The caller may read every topic but this.
    denied: &'static str,
}

fn replay(
    records: &[Record],
    topics: &BTreeMap<String, ListedTopic>,
    now: Now,
) -> GroupCoordinator {
    let mut snapshot = Snapshot::default();
    records.iter().for_each(|it| snapshot.apply(&it.key, it.value.as_deref()).unwrap());
    let partitions = |id| topics.values().find(|it| it.id == id).map_or(0, |it| it.partitions);
    let mut coordinator = GroupCoordinator::new(now.elapsed, snapshot, partitions, None);
    coordinator.handle_topics(now, topics.clone().into_iter().collect());
    coordinator
}

impl Bench {
    /// With the topics "a" and "b", of four partitions each.
    fn new() -> Self {
        let mut this = Self {
            coordinator: GroupCoordinator::new(Duration::ZERO, Snapshot::default(), |_| 0, None),
            elapsed: Duration::ZERO,
            topics: BTreeMap::new(),
            log: Vec::new(),
            serial: 0,
            replies: BTreeMap::new(),
            denied: "",
        };
        this.set_topic("a", A, 4);
        this.set_topic("b", B, 4);
        this
    }

    fn now(&self) -> Now {
        Now { elapsed: self.elapsed, unix_millis: self.elapsed.as_millis() as i64 }
    }

    fn set_topic(&mut self, name: &str, id: TopicId, partitions: u32) {
        self.topics.insert(name.into(), ListedTopic { id, partitions, drops_applied: false });
        self.coordinator.handle_topics(self.now(), self.topics.clone().into_iter().collect());
        self.flush();
    }

    fn flush(&mut self) -> Vec<(RequestId, log_segment::Result<groups::Reply>)> {
        let Some(round) = self.coordinator.poll_round(self.elapsed) else { return Vec::new() };
        self.log.extend(round.records);
        for (id, reply) in round.kafka_replies {
            assert!(self.replies.insert(id, reply.map_err(|it| it.code)).is_none());
        }
        round.replies
    }

    fn fail_over(&mut self) {
        self.coordinator = replay(&self.log, &self.topics, self.now());
    }

    fn pass(&mut self, time: Duration) {
        let until = self.elapsed + time;
        while self.elapsed < until {
            self.elapsed = until.min(self.elapsed + Duration::from_millis(250));
            self.coordinator.handle_timeout(self.now());
            self.flush();
        }
    }

    fn send_to(&mut self, group: &str, request: Request) -> RequestId {
        self.serial += 1;
        let (id, denied) = (RequestId(self.serial), self.denied);
        self.coordinator.handle_kafka_request(self.now(), id, group, request, &|it| it != denied);
        self.flush();
        id
    }

    fn send(&mut self, request: Request) -> RequestId {
        self.send_to(GROUP, request)
    }

    fn ask(&mut self, request: Request) -> Outcome {
        let id = self.send(request);
        self.replies.remove(&id).expect("it is answered at once")
    }

    fn ask_natively(&mut self, request: groups::Request) -> log_segment::Result<groups::Reply> {
        self.coordinator.handle_request(self.now(), (RequestId(0), 0), GROUP, request, |_| Ok(()));
        self.flush().pop().unwrap().1
    }

    fn view<T>(&self, look: impl FnOnce(View) -> T) -> T {
        look(self.coordinator.kafka_view(&|it| it != self.denied))
    }

    fn describe(&self) -> Description {
        self.view(|it| it.describe(GROUP)).unwrap()
    }

    fn joined(&mut self, id: RequestId) -> Joined {
        match self.replies.remove(&id) {
            Some(Ok(Reply::Joined(joined))) => joined,
            other => panic!("not joined: {other:?}"),
        }
    }

    /// A stable generation of these members. Each is assigned its own id.
    fn form(&mut self, joins: impl IntoIterator<Item = Join>) -> Vec<Sender> {
        let send = |join: Join| (join.sender.instance.clone(), self.send(Request::Join(join)));
        let sent: Vec<_> = joins.into_iter().map(send).collect();
        self.pass(Duration::from_millis(100));
        let mut senders = Vec::new();
        for (instance, id) in sent {
            let joined = self.joined(id);
            senders.push(Sender { instance, ..sender(&joined.member, joined.generation) });
            self.send(sync(&senders[senders.len() - 1], &joined));
        }
        assert_eq!(self.describe().listing.state, State::Stable);
        senders
    }

    /// Commits an offset in partition 0 of "a".
    fn commit(&mut self, sender: &Sender, offset: i64) -> Result<(), Code> {
        match self.ask(commit(sender, "a", vec![offset_commit(0, offset)]))? {
            Reply::Each(outcomes) => outcomes[0],
            other => panic!("not committed: {other:?}"),
        }
    }

    /// Every offset of the group, with its leader epoch.
    fn offsets(&self) -> Vec<(LogKey, (i64, i32))> {
        let topics = self.view(|it| it.offsets(GROUP, &outsider(), None)).unwrap();
        topics
            .into_iter()
            .flat_map(|it| it.offsets)
            .map(|(key, it)| (key, it.as_sent.unwrap()))
            .collect()
    }

    fn beat(&mut self, heartbeat: ConsumerHeartbeat) -> Result<ConsumerReply, Code> {
        match self.ask(Request::ConsumerHeartbeat(heartbeat))? {
            Reply::Consumer(reply) => Ok(reply),
            other => panic!("not a heartbeat's reply: {other:?}"),
        }
    }
}

fn sender(member: &str, epoch: i32) -> Sender {
    Sender { member: member.into(), instance: None, epoch }
}

fn outsider() -> Sender {
    sender("", -1)
}

fn subscription(topics: &[&str]) -> Bytes {
    let mut bytes = vec![0, 0, 0, 0, 0, topics.len() as u8];
    topics.iter().for_each(|it| bytes.extend([&[0, it.len() as u8], it.as_bytes()].concat()));
    bytes.into()
}

/// A first join of a consumer of "a". Its id sorts by `nonce`.
fn join(nonce: u128) -> Join {
    Join {
        sender: outsider(),
        client: ClientInfo { id: "client".into(), host: "/127.0.0.1".into() },
        nonce,
        session_timeout: SESSION,
        rebalance_timeout: REBALANCE,
        protocol_type: "consumer".into(),
        protocols: vec![("range".into(), subscription(&["a"]))],
        can_repeat_with_id: false,
        can_skip_assignment: true,
    }
}

fn rejoin(sender: &Sender) -> Request {
    Request::Join(Join { sender: sender.clone(), ..join(0) })
}

fn static_join(nonce: u128, instance: &str) -> Join {
    Join { sender: Sender { instance: Some(instance.into()), ..outsider() }, ..join(nonce) }
}

fn assignment_of(member: &MemberId, generation: i32) -> Bytes {
    format!("{member} {generation}").into()
}

fn sync(sender: &Sender, joined: &Joined) -> Request {
    let assign =
        |(id, ..): &(MemberId, _, _)| (id.to_string(), assignment_of(id, joined.generation));
    let assignments = joined.members.iter().map(assign).collect();
    Request::Sync(SyncRequest {
        sender: sender.clone(),
        protocol_type: None,
        protocol: None,
        assignments,
    })
}

fn offset_commit(partition: i32, offset: i64) -> OffsetCommit {
    OffsetCommit {
        partition,
        offset,
        leader_epoch: -1,
        metadata: String::new(),
        current_epoch: Epoch(7),
    }
}

fn commit(sender: &Sender, topic: &str, commits: Vec<OffsetCommit>) -> Request {
    Request::Commit {
        sender: sender.clone(),
        knows_member_epochs: true,
        topics: vec![(topic.into(), commits)],
    }
}

/// One that changes nothing.
fn heartbeat(member: &str, epoch: i32) -> ConsumerHeartbeat {
    ConsumerHeartbeat {
        sender: sender(member, epoch),
        client: ClientInfo::default(),
        nonce: 0,
        rack: None,
        rebalance_timeout: None,
        topics: None,
        pattern: None,
        matches: None,
        assignor: None,
        owned: None,
    }
}

fn owning(member: &str, epoch: i32, owned: &BTreeSet<LogKey>) -> ConsumerHeartbeat {
    ConsumerHeartbeat { owned: Some(owned.clone()), ..heartbeat(member, epoch) }
}

fn names(topics: &[&str]) -> BTreeSet<String> {
    topics.iter().map(|it| it.to_string()).collect()
}

fn first_heartbeat(member: &str, topics: &[&str]) -> ConsumerHeartbeat {
    ConsumerHeartbeat {
        rebalance_timeout: Some(REBALANCE),
        topics: Some(names(topics)),
        ..owning(member, 0, &BTreeSet::new())
    }
}
