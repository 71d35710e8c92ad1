//! Three copies of a log under a replication protocol of your own, through a change of leader.
//!
//! Here the network is a function call, and `main` elects the leaders.

use log_segment::{Epoch, LogId, Offset, Options, Position, Replica, Result};

/// The last position that both logs have passed through.
fn last_shared(leader: &Replica, follower: &Replica) -> Position {
    let epoch_end = |replica: &Replica, epoch: Epoch| {
        let next = replica.epochs().into_iter().find(|start| start.epoch > epoch);
        next.map_or(replica.position().offset, |start| start.offset)
    };
    let known = leader.epochs();
    let shared = follower.epochs().into_iter().rfind(|start| known.contains(start));
    let epoch = shared.unwrap_or_default().epoch;
    Position::new(epoch, epoch_end(leader, epoch).min(epoch_end(follower, epoch)))
}

/// Makes the follower's log the same as the leader's, and says how far it is durable.
fn replicate(leader: &Replica, follower: &Replica) -> Result<Position> {
    follower.cut(last_shared(leader, follower))?;
    while follower.position() != leader.position() {
        follower.submit_encoded(&leader.read_encoded(follower.position(), 1 << 20)?)?;
    }
    follower.sync()
}

/// Appends on the leader and one follower, which of three copies is a quorum.
fn commit(leader: &Replica, follower: &Replica, value: &[u8]) -> Result<Offset> {
    let offset = leader.log().submit(value)?.offset();
    let mark = replicate(leader, follower)?.offset.min(leader.sync()?.offset);
    leader.set_high_watermark(mark)?;
    follower.set_high_watermark(mark)?;
    Ok(offset)
}

fn committed(replica: &Replica) -> Result<Vec<String>> {
    let text = |value: Option<&[u8]>| String::from_utf8_lossy(value.unwrap_or_default()).into();
    replica.log().read(..)?.map(|entry| Ok(text(entry?.value()))).collect()
}

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let open = |name| Options::new().open_replica(dir.path().join(name), LogId(42));
    let (a, b, c) = (open("a")?, open("b")?, open("c")?);

    a.begin_epoch(Epoch(1))?;
    commit(&a, &b, b"deposit 100")?;
    // `a` is cut off. This entry is on its disk, but no reader sees it.
    a.log().append(b"withdraw 999")?;
    assert_eq!(committed(&a)?, ["deposit 100"]);

    // `b` has every committed entry, so it may lead. `c` may not.
    b.begin_epoch(Epoch(2))?;
    commit(&b, &c, b"withdraw 30")?;

    // `a` comes back, and drops the entry that was never committed.
    replicate(&b, &a)?;
    a.set_high_watermark(b.log().high_watermark())?;
    for replica in [&a, &b, &c] {
        assert_eq!(committed(replica)?, ["deposit 100", "withdraw 30"]);
    }
    println!("{:?}", committed(&a)?);
    Ok(())
}

#[test]
fn the_copies_agree_after_a_change_of_leader() {
    main().unwrap();
}
