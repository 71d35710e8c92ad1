//! Three real members on loopback, and openraft's own suite for stores.

use std::sync::OnceLock;

use log_core::LogId;
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::*;
use crate::coordinator::contract::{self, settle};
use crate::net::budget::Budget;
use crate::net::handshake::{ClusterKey, Hello, Purpose, accept};
use crate::net::service::{Budgets, Responder, serve};
use crate::net::tls::{Credentials, Security};

struct FreshStores;

impl StoreBuilder<Types, Journal, Machine, TempDir> for FreshStores {
    async fn build(&self) -> Result<(TempDir, Journal, Machine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let journal = Journal::open(dir.path()).unwrap();
        Ok((dir, journal.clone(), Machine::new(journal).unwrap()))
    }
}

#[tokio::test]
async fn the_store_passes_the_storage_suite_of_openraft() {
    Suite::test_all(FreshStores).await.unwrap();
}

async fn answer_on(listener: TcpListener, member: Arc<OnceLock<Arc<Embedded>>>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        let Some(member) = member.get().cloned() else { continue };
        connections.spawn(async move {
            let credentials = Credentials::load(&Security::default()).unwrap();
            let stream = accept(socket, &credentials).await?.welcome(None).await?;
            let handle = |question, responder: Responder<Outcome>| {
                let member = member.clone();
                tokio::spawn(async move { responder.send(member.answer(question).await) });
                None
            };
            serve(stream, &Budgets::new(transport::FRAME_BYTES, Budget::new(1 << 20)), handle).await
        });
    }
}

/// Founds a cluster with identities from 1, or restarts a cluster of one.
async fn start(dir: &Path, size: u64) -> (Vec<Arc<Embedded>>, Vec<Task>) {
    let (mut founders, mut slots, mut servers) = (BTreeMap::new(), Vec::new(), Vec::new());
    for identity in 1..=size {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        founders.insert(identity, listener.local_addr().unwrap().to_string());
        let slot = Arc::new(OnceLock::new());
        servers.push(Task::spawn(answer_on(listener, slot.clone())));
        slots.push(slot);
    }
    let mut members = Vec::new();
    for (identity, slot) in (1..).zip(slots) {
        let purpose = Purpose::Coordinator { address: founders[&identity].clone() };
        let hello = Hello { purpose, cluster: Some(ClusterKey { cluster: 1, log: LogId(1) }) };
        let credentials = Credentials::load(&Security::default()).unwrap();
        let transport = Transport::new(credentials, hello, Duration::from_secs(10));
        let journal = Journal::open(&dir.join(identity.to_string())).unwrap();
        let (founders, timeout) = (Some(founders.clone()), Duration::from_secs(1));
        let member = Embedded::start(journal, identity, founders, transport, timeout, timeout);
        members.push(Arc::new(member.await.unwrap()));
        slot.set(members.last().unwrap().clone()).unwrap();
    }
    (members, servers)
}

#[tokio::test]
async fn openraft_keeps_the_contract() {
    let dir = TempDir::new().unwrap();
    let (members, _servers) = start(dir.path(), 3).await;
    contract::check(members.into_iter().map(|member| member as _).collect()).await;
}

#[tokio::test]
async fn records_survive_snapshots_and_a_restart() {
    let dir = TempDir::new().unwrap();
    let (members, _servers) = start(dir.path(), 1).await;
    let mut version = 0;
    for round in 0..2500u32 {
        version = settle(&*members[0], "counter", version, &round.to_le_bytes()).await;
    }
    members[0].shutdown().await.unwrap();
    let salvaged = Embedded::salvage(&dir.path().join("1"), "").unwrap();

    let (members, _servers) = start(dir.path(), 1).await;
    let last = Versioned::new(version, Bytes::copy_from_slice(&2499u32.to_le_bytes()));
    assert_eq!(members[0].read("counter").await.unwrap(), last);
    assert_eq!(salvaged, [("counter".to_owned(), last)]);
    assert!(members[0].journal.entries().len() < 2000, "the journal was never purged");
}

#[tokio::test]
async fn a_member_does_not_answer_for_another_identity() {
    let dir = TempDir::new().unwrap();
    let (members, _servers) = start(dir.path(), 1).await;
    members[0].read("anything").await.unwrap();
    let read = || Question::Forwarded(Operation::Read("anything".into()));
    assert!(matches!(members[0].answer((1, read())).await, Outcome::Read(_)));
    assert!(matches!(members[0].answer((2, read())).await, Outcome::Refused(_)));
}

/// How long the slow peer takes to greet, and to answer.
const SLOW: Duration = Duration::from_millis(200);

/// A transport with this patience, and the address of a slow peer that takes one connection.
async fn slow_peer(patience: Duration) -> (Transport, String, Task) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let credentials = || Credentials::load(&Security::default()).unwrap();
    let peer = Task::spawn(async move {
        let (socket, _) = listener.accept().await.unwrap();
        drop(listener);
        let caller = accept(socket, &credentials()).await.unwrap();
        tokio::time::sleep(SLOW).await;
        let handle = |_: Addressed, responder: Responder<Outcome>| {
            tokio::spawn(async move {
                tokio::time::sleep(SLOW).await;
                responder.send(Outcome::List(vec![]));
            });
            None
        };
        let (stream, budget) = (caller.welcome(None).await.unwrap(), Budget::new(1 << 20));
        let _ = serve(stream, &Budgets::new(transport::FRAME_BYTES, budget), handle).await;
    });
    let hello = Hello { purpose: Purpose::Coordinator { address: address.clone() }, cluster: None };
    (Transport::new(credentials(), hello, patience), address, peer)
}

#[tokio::test]
async fn a_dial_outlives_the_callers_who_give_up_on_it() {
    let (transport, address, _peer) = slow_peer(Duration::from_secs(60)).await;
    let ask = || transport.ask(&address, 1, Question::Forwarded(Operation::List("".into())));
    for _ in 0..3 {
        assert!(tokio::time::timeout(SLOW / 10, ask()).await.is_err());
    }
    assert!(matches!(ask().await, Outcome::List(_)));
}

#[tokio::test]
async fn a_snapshot_may_take_longer_than_other_questions() {
    let (transport, address, _peer) = slow_peer(SLOW / 10).await;
    let snapshot = Question::Snapshot(openraft::Vote::new(1, 1).into(), samples::snapshot());
    assert!(matches!(transport.ask(&address, 1, snapshot).await, Outcome::List(_)));
}

#[test]
fn a_journal_of_a_newer_format_is_refused_and_keeps_its_entries() {
    let dir = TempDir::new().unwrap();
    let log = log_segment::Options::new().open(dir.path()).unwrap();
    log.append(&[2, 0, 0][..]).unwrap();
    log.close().unwrap();
    let error = Journal::open(dir.path()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("format 2"), "{error}");
    let log = log_segment::Options::new().open(dir.path()).unwrap();
    assert_eq!(log.get(0).unwrap().unwrap().value(), Some(&[2, 0, 0][..]));
}
