//! Trimming, retention and compaction across a cluster.

use log_replica::protocol::{NodeId, Reply, Request};
use log_segment::{Compaction, Retention};

use crate::script::Item::{Delete, Plain, Put};
use crate::script::*;

fn first_offset(world: &World, node: u64) -> u64 {
    world.status(node).first_offset.0
}

/// A cluster in which one follower is down, and ends before the others' logs start.
fn left_behind(seed: u64) -> (World, u64) {
    let setup = Setup { seed, checkpoint_every: Some(10), ..Setup::new(3, Majority) };
    let (mut world, _, [late, _]) = three(setup);
    world.commit(&[Put(0), Put(1)]);
    world.settle();
    world.kill(late);
    world.commit(&[Delete(0), Put(2)]);
    world.fill(20);
    assert_eq!(world.ask(Request::Trim { before: 15.into() }).unwrap(), Reply::Mark(15.into()));
    (world, late)
}

#[test]
fn follower_behind_the_trim_reaches_the_right_state_wherever_its_install_crashes() {
    for calls in 0.. {
        let (mut world, late) = left_behind(calls);
        world.start(late);
        world.run_until("it downloads", |world| world.why_behind(late).contains("checkpoint"));
        world.disk(late).crash_at_call(calls);
        world.run_until("it crashes or installs", |world| {
            !world.is_running(late) || world.status(late).counters.installs == 1
        });
        let has_crashed = !world.is_running(late);
        world.power_cut(late);
        // Settling compares the state that it has restored with the right one.
        assert_eq!(world.agreed_log().len(), 9);
        if !has_crashed {
            assert!(calls > 5);
            return;
        }
    }
}

#[test]
fn checkpoint_transfer_resumes_over_a_link_that_keeps_breaking() {
    let (mut world, late) = left_behind(0);
    let leader = world.await_leader();
    world.delay(leader, late, ms(30));
    world.start(late);
    // The link never holds for long enough to carry all three chunks.
    for _ in 0..100 {
        world.join(leader, late);
        world.run_for(ms(70));
        world.cut(leader, late);
        world.run_for(ms(100));
    }
    assert_eq!(world.status(late).counters.installs, 1);
}

fn compacting() -> (World, u64, [u64; 2]) {
    let mut setup = Setup::new(3, Majority);
    setup.config.compaction = Some(Compaction::new().tombstone_grace(ms(1000)));
    three(setup)
}

fn has_key(world: &World, node: u64) -> bool {
    world.read(node).iter().any(|(_, item)| matches!(item, Put(0) | Delete(0)))
}

fn compact_key_away(world: &mut World) {
    for _ in 0..20 {
        world.fill(20);
        (1..=3).for_each(|node| world.jump_clock(node, 60_000));
        world.run_for(ms(2000));
        if (1..=3).all(|node| !has_key(world, node)) {
            return;
        }
    }
    panic!("the key or its tombstone stays");
}

#[test]
fn tombstone_outlives_its_grace_until_an_absent_follower_has_compacted_past_it() {
    let (mut world, leader, [away, _]) = compacting();
    world.commit(&[Put(0)]);
    world.settle();
    world.kill(away);
    world.commit(&[Delete(0)]);
    for _ in 0..3 {
        world.fill(40);
        world.jump_clock(leader, 60_000);
        world.run_for(ms(5000));
    }
    assert_eq!(world.read(leader)[0], (1, Delete(0)));
    world.start(away);
    compact_key_away(&mut world);
}

#[test]
fn deleted_key_does_not_return_with_a_backup_from_before_its_tombstone() {
    // A slow node has time to speak while it empties its log, and hears the answer afterwards.
    for slowness in [0, 250] {
        let (mut world, leader, [node, other]) = compacting();
        world.commit(&[Put(0)]);
        world.fill(40);
        world.settle();
        let backup = world.backup(node);
        world.commit(&[Delete(0)]);
        compact_key_away(&mut world);
        // A leader elected after a trim no longer knows the epoch of an empty log.
        world.ask(Request::Trim { before: 15.into() }).unwrap();
        world.settle();
        (1..=3).for_each(|node| world.kill(node));
        world.start(leader);
        world.start(other);
        let leader = world.await_leader();
        world.replace_disk(node, backup);
        world.delay(leader, node, ms(slowness));
        world.slow_syncs(node, ms(slowness));
        world.start(node);
        world.run_until("it has started over", |world| world.status(node).counters.resets == 1);
        world.settle();
        assert!(!has_key(&world, node));
        assert_eq!(world.status(node).counters.resets, 1);
    }
}

#[test]
fn new_member_takes_no_entries_until_its_disk_says_that_it_is_one() {
    // Otherwise it could restart as an outsider with an outdated log, and empty it while counted.
    let (mut world, ..) = compacting();
    world.commit(&[Delete(0)]);
    compact_key_away(&mut world);
    world.start(4);
    world.add(4);
    world.run_until("it is admitted", |world| {
        world.record().members.get(&NodeId(4)).is_some_and(|member| member.identity.is_some())
    });
    world.hang_disk(4, true);
    world.run_for(ms(1000));
    assert_eq!(world.end(4).offset.0, 0);
    assert_eq!(world.why_behind(4), "it is not fetching");
    world.power_cut(4);
    world.hang_disk(4, false);
    world.start(4);
    world.settle();
    assert_eq!(world.tally().get("resets"), 0);
}

#[test]
fn applied_retention_waits_for_a_dead_member_unless_a_size_limit_says_otherwise() {
    let applied = Retention::new().drop_applied(true);
    for (retention, waits) in [(applied.clone(), true), (applied.max_bytes(5000), false)] {
        let mut setup = Setup { checkpoint_every: Some(10), ..Setup::new(3, Majority) };
        setup.config.retention = Some(retention);
        let (mut world, leader, [dead, other]) = three(setup);
        world.kill(dead);
        world.fill(100);
        world.run_for(ms(5000));
        assert_eq!([leader, other].map(|node| first_offset(&world, node) == 0), [waits; 2]);
        world.start(dead);
        world.run_until("all drop", |w| (1..=3).all(|node| first_offset(w, node) > 70));
        world.settle();
    }
}

#[test]
fn nothing_is_dropped_or_compacted_by_default() {
    let (mut world, ..) = three(Setup { checkpoint_every: Some(10), ..Setup::new(3, Majority) });
    for _ in 0..100 {
        world.commit(&[Put(0)]);
    }
    world.run_for(ms(20_000));
    assert_eq!(world.agreed_log().len(), 100);
}

#[test]
fn trim_reaches_a_member_that_was_down_and_never_passes_the_mark() {
    let (mut world, _, [down, _]) = cluster(Majority);
    world.fill(60);
    world.settle();
    world.kill(down);
    let answer = world.ask(Request::Trim { before: 61.into() });
    assert_eq!(refusal(answer), Some(ErrorKind::InvalidInput));
    let Ok(Reply::Mark(first)) = world.ask(Request::Retain(Retention::new().max_bytes(4000)))
    else {
        panic!("retention was refused");
    };
    assert!(first.0 > 0);
    world.start(down);
    world.run_until("all trim", |w| (1..=3).all(|node| first_offset(w, node) == first.0));
}

#[test]
fn cluster_whose_disks_all_fill_elects_a_leader_trims_and_takes_appends_again() {
    for rule in RULES {
        let (mut world, ..) = cluster(rule);
        for _ in 0..30 {
            world.commit(&[Plain(10_000)]);
        }
        world.settle();
        (1..=3).for_each(|node| world.fill_disk(node, true));
        (1..=3).for_each(|node| world.power_cut(node));
        (1..=3).for_each(|node| world.start(node));
        for _ in 0..4 {
            let leader = world.settle();
            let id = world.submit(leader, &[Plain(10_000)]);
            assert_eq!(refusal(world.wait(id)), Some(ErrorKind::Full));
            world.run_for(ms(500));
        }
        assert_eq!(world.ask(Request::Trim { before: 28.into() }).unwrap(), Reply::Mark(28.into()));
        assert_eq!(world.commit(&[Plain(10_000)]), 30..31);
        assert_eq!(world.agreed_log().len(), 3);
    }
}
