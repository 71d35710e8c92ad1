//! What every coordinator must do, checked through several handles on the same records.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::{Coordinator, MemoryCoordinator, Swap, Versioned};

/// Stores a value with no rival. A swap that fails may have happened, so it is repeated.
pub(super) async fn settle(on: &dyn Coordinator, name: &str, expected: u64, value: &[u8]) -> u64 {
    let mut in_doubt = false;
    loop {
        match on.swap(name, expected, Some(Bytes::copy_from_slice(value))).await {
            Ok(Swap::Done(version)) => return version,
            Ok(Swap::Stale(now)) => {
                assert!(in_doubt && now.value == value, "{name} holds {now:?}");
                return now.version;
            }
            Err(_) => in_doubt = true,
        }
    }
}

async fn swap(on: &dyn Coordinator, name: &str, expected: u64, value: Option<Bytes>) -> Swap {
    loop {
        if let Ok(outcome) = on.swap(name, expected, value.clone()).await {
            return outcome;
        }
    }
}

pub(super) async fn check(handles: Vec<Arc<dyn Coordinator>>) {
    let [a, b, c] = [0, 1, 2].map(|index| &*handles[index % handles.len()]);

    // A write shows at once through every handle.
    assert_eq!(a.read("x").await.unwrap(), Versioned::default());
    let first = settle(a, "x", 0, b"one").await;
    let one = Versioned::new(first, "one".into());
    assert!(first > 0);
    assert_eq!(b.read("x").await.unwrap(), one);

    // A swap from any other version changes nothing and says what is there.
    for wrong in [0, first + 1] {
        assert_eq!(swap(c, "x", wrong, Some("no".into())).await, Swap::Stale(one.clone()));
        assert_eq!(swap(c, "x", wrong, None).await, Swap::Stale(one.clone()));
    }

    // A watch gives what it has missed, and otherwise waits for the next change to its record.
    assert_eq!(c.watch("x", 0).await.unwrap(), one);
    let mut watch = c.watch("x", first);
    settle(a, "xy", 0, b"other").await;
    c.read("xy").await.unwrap();
    assert!((&mut watch).now_or_never().is_none());
    let (seen, second) = tokio::join!(watch, settle(b, "x", first, b"two"));
    assert!(second > first);
    assert_eq!(seen.unwrap(), Versioned::new(second, "two".into()));

    // A record that is deleted and made anew never repeats a version.
    swap(a, "x", second, None).await;
    assert_eq!(b.read("x").await.unwrap(), Versioned::default());
    assert!(settle(c, "x", 0, b"").await > second);

    settle(a, "w", 0, b"before").await;
    settle(a, "y", 0, b"after").await;
    let names: Vec<_> = b.list("x").await.unwrap().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["x", "xy"]);

    // Changes start with the whole list, and then tell of every write and deletion under a prefix.
    let (mut copy, mut after) = (std::collections::BTreeMap::new(), None);
    let made = settle(a, "xz", 0, b"new").await;
    for deletes in [false, true] {
        if deletes {
            swap(a, "xz", made, None).await;
            settle(b, "x2", 0, b"later").await;
        }
        while !copy.clone().into_iter().eq(b.list("x").await.unwrap()) {
            let changes = c.changes("x", after).await.unwrap();
            assert_eq!(changes.is_whole, after.replace(changes.until).is_none());
            copy.extend(changes.records);
            copy.retain(|_, record| record.version != 0);
        }
    }

    // Rivals that each add their own bytes lose none of each other's.
    let rival = async |on: &dyn Coordinator, bytes: std::ops::Range<u8>| {
        for byte in bytes {
            let mut now = on.read("race").await.unwrap();
            while !now.value.contains(&byte) {
                let longer = Bytes::from([&now.value[..], &[byte]].concat());
                now = match swap(on, "race", now.version, Some(longer.clone())).await {
                    Swap::Done(version) => Versioned::new(version, longer),
                    Swap::Stale(now) => now,
                };
            }
        }
    };
    join_all([rival(a, 0..20), rival(b, 20..40), rival(c, 40..60)]).await;
    let mut bytes = a.read("race").await.unwrap().value.to_vec();
    bytes.sort_unstable();
    assert_eq!(bytes, (0..60).collect::<Vec<u8>>());
}

#[tokio::test]
async fn memory_keeps_the_contract() {
    let coordinator = MemoryCoordinator::default();
    check(vec![Arc::new(coordinator.clone()), Arc::new(coordinator)]).await;
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn etcd_keeps_the_contract() {
    let server = tidelog_testkit::Etcd::start();
    let mut handles = Vec::new();
    for _ in 0..3 {
        let etcd = super::etcd::Etcd::new(server.url(), &crate::Security::default()).await;
        handles.push(Arc::new(etcd.unwrap()) as _);
    }
    check(handles).await;
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn once_an_etcd_member_has_answered_the_dead_ones_get_no_calls() {
    let server = tidelog_testkit::Etcd::start();
    let [before, after] = [(); 2].map(|()| tidelog_testkit::free_address());
    let urls = format!("http://{before},{},http://{after}", server.url());
    let etcd = super::etcd::Etcd::new(&urls, &crate::Security::default()).await.unwrap();
    let mut failed = Vec::new();
    for call in 0..50 {
        failed.extend(etcd.read("x").await.err().map(|_| call));
    }
    assert_eq!(failed, [0]);
}
