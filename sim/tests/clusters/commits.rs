//! When the mark moves, and what an answer means.

use log_core::Producer;
use log_replica::protocol::{Ack, Reply, Request};

use crate::script::Item::{Plain, Put};
use crate::script::*;

#[test]
fn logs_ending_at_8_6_and_6_give_a_mark_of_6_and_then_8() {
    for rule in RULES {
        let (mut world, leader, [a, b]) = cluster(rule);
        world.fill(6);
        world.settle();
        world.cut(leader, a);
        world.cut(leader, b);
        world.submit(leader, &[Plain(1), Plain(2)]);
        world.run_for(ms(200));
        assert_eq!([leader, a, b].map(|node| world.end(node).offset.0), [8, 6, 6]);
        assert_eq!(world.mark(leader), 6);

        world.join(leader, a);
        world.run_for(ms(250));
        assert_eq!(world.end(a).offset.0, 8);
        assert_eq!(world.mark(leader), if rule == Majority { 8 } else { 6 });
        world.heal();
        world.run_until("the mark is 8", |w| (1..=3).all(|node| w.mark(node) == 8));
    }
}

#[test]
fn entry_on_the_leader_alone_is_never_read_and_is_dropped_when_it_returns_deposed() {
    for rule in RULES {
        let (mut world, old, _) = cluster(rule);
        world.fill(41);
        world.settle();
        world.isolate(old);
        let lonely = world.submit(old, &[Plain(41)]);
        world.run_for(ms(100));
        assert_eq!((world.mark(old), world.replica(old).synced_position().offset.0), (41, 42));
        assert!((1..=3).all(|node| world.read(node).len() == 41));

        assert_eq!(refusal(world.wait(lonely)), Some(ErrorKind::OutcomeUnknown));
        assert_eq!(world.commit(&[Plain(7)]), 41..42);
        assert_eq!(world.read(old).len(), 41);
        world.heal();
        assert_eq!(world.agreed_log()[41..], [Plain(7)]);
        assert_eq!(world.status(old).counters.truncations, 1);
    }
}

#[test]
fn replicas_that_crash_in_turn_apply_their_way_to_one_state() {
    let (mut world, ..) = three(Setup { checkpoint_every: Some(10), ..Setup::new(3, Majority) });
    world.start_producers(2, ms(50));
    for node in 1..=3 {
        world.run_for(ms(500));
        world.power_cut(node);
        world.run_for(ms(1500));
        world.start(node);
    }
    // Settling compares each application's state with the one that the entries lead to.
    assert!(world.agreed_log().len() > 100);
}

#[test]
fn readers_on_followers_see_a_lone_entry_without_waiting_for_a_heartbeat() {
    let (mut world, leader, _) = cluster(Majority);
    for entries in 1..=20 {
        world.run_for(ms(333));
        world.submit(leader, &[Plain(1)]);
        // One sync and three messages. A heartbeat takes 94 ms.
        world.run_for(ms(7));
        assert_eq!([1, 2, 3].map(|node| world.mark(node)), [entries; 3]);
    }
}

#[test]
fn commit_takes_one_round_trip_and_one_sync_however_many_appends_are_in_flight() {
    // A roll takes syncs of its own, so the segment has room for all.
    let (mut world, leader, followers) =
        three(Setup { segment_bytes: 1 << 20, ..Setup::new(3, InSync) });
    for node in followers {
        world.delay(leader, node, ms(50));
        world.delay(node, leader, ms(50));
    }
    (1..=3).for_each(|node| world.slow_disk(node, ms(5)));
    world.run_for(ms(500));
    let mut sent = Vec::new();
    for _ in 0..30 {
        sent.push(world.submit(leader, &[Plain(10)]));
        world.run_for(ms(10));
        assert!(sent.iter().rev().skip(11).all(|&id| world.answer(id).is_some()));
    }
}

#[test]
fn entry_of_the_largest_size_replicates_whatever_the_fetch_size() {
    let mut setup = Setup::new(3, Majority);
    setup.config.fetch_bytes = 1;
    setup.config.scrub_bytes_per_second = 0;
    let (mut world, _, [late, _]) = three(setup);
    world.kill(late);
    let largest = Plain(log_core::Limits::default().entry_bytes);
    world.commit(&[largest]);
    world.commit(&[Plain(1)]);
    assert_eq!(world.agreed_log(), [largest, Plain(1)]);
}

#[test]
fn every_acknowledged_entry_is_there_after_all_nodes_lose_power_at_once() {
    for (seed, rule) in (0..12).zip(RULES.into_iter().cycle()) {
        let (mut world, leader, _) = three(Setup { seed, ..Setup::new(3, rule) });
        let items: Vec<_> = (0..20).map(Plain).collect();
        let mut sent = Vec::new();
        for item in &items {
            sent.push(world.submit(leader, &[*item]));
            world.run_for(ms(1));
        }
        let acknowledged = sent.iter().filter(|&&id| world.answer(id).is_some()).count();
        assert!((1..20).contains(&acknowledged));
        (1..=3).for_each(|node| world.power_cut(node));
        assert!(world.agreed_log().starts_with(&items[..acknowledged]));
    }
}

/// Commits three pipelined batches, does `then`, kills the leader and sends them all again.
fn retry_after_failover(setup: Setup, then: impl Fn(&mut World)) {
    let (mut world, old, _) = three(setup);
    let batches = [0, 1, 2]
        .map(|sequence| world.batch(&[Put(0), Put(1)], Some(Producer { id: 7, sequence }), None));
    let send = |world: &mut World, node| {
        let ids = [0, 1, 2].map(|n| world.append(node, batches[n], Ack::Committed, n > 0));
        ids.map(|id| offsets(world.wait(id)))
    };
    assert_eq!(send(&mut world, old), [0..2, 2..4, 4..6]);
    then(&mut world);
    let end = world.end(old).offset;
    (1..=3).for_each(|node| world.kill(node));
    others(old).into_iter().for_each(|node| world.start(node));
    let new = world.await_leader();
    assert_eq!(send(&mut world, new), [0..2, 2..4, 4..6]);
    assert_eq!(world.end(new).offset, end);
}

#[test]
fn batches_retried_after_a_failover_are_stored_once_and_return_their_first_offsets() {
    for rule in RULES {
        retry_after_failover(Setup::new(3, rule), |_| {});
    }
}

#[test]
fn retried_batches_are_recognised_after_their_entries_were_trimmed() {
    retry_after_failover(Setup::new(3, Majority), |world| {
        world.fill(40);
        world.ask(Request::Trim { before: 45.into() }).unwrap();
        world.run_until("all have trimmed", |w| (1..=3).all(|n| w.read(n).len() == 1));
    });
}

#[test]
fn retried_batches_are_recognised_after_their_entries_were_compacted() {
    let mut setup = Setup::new(3, Majority);
    setup.config.compaction = Some(log_segment::Compaction::new());
    retry_after_failover(setup, |world| {
        world.commit(&[Put(0), Put(1)]);
        world.fill(40);
        world.run_until("all have compacted", |w| (1..=3).all(|n| w.read(n)[0].0 == 6));
    });
}

#[test]
fn pipelined_batch_is_refused_while_its_predecessor_is_missing() {
    let (mut world, leader, _) = cluster(Majority);
    let second = world.batch(&[Plain(2)], Some(Producer { id: 7, sequence: 1 }), None);
    let id = world.append(leader, second, Ack::Committed, true);
    assert_eq!(refusal(world.wait(id)), Some(ErrorKind::Unavailable));
    assert_eq!(world.agreed_log(), []);
}

#[test]
fn of_two_appends_for_the_same_offset_only_the_first_is_stored() {
    let (mut world, leader, _) = cluster(Majority);
    let [first, second] = [1, 2].map(|size| {
        let batch = world.batch(&[Plain(size)], None, Some(0));
        world.append(leader, batch, Ack::Committed, false)
    });
    assert_eq!(offsets(world.wait(first)), 0..1);
    assert_eq!(refusal(world.wait(second)), Some(ErrorKind::Conflict));
    assert_eq!(world.agreed_log(), [Plain(1)]);
}

#[test]
fn deposed_leader_does_not_refuse_an_append_for_good_on_the_strength_of_its_stale_log() {
    let (mut world, old, _) = cluster(Majority);
    let batches = [0, 1, 2]
        .map(|sequence| world.batch(&[Plain(1)], Some(Producer { id: 7, sequence }), None));
    let id = world.append(old, batches[0], Ack::Committed, false);
    offsets(world.wait(id));
    world.pause(old);
    world.isolate(old);
    world.run_until("it is replaced", |world| world.leader().is_some_and(|new| new != old));
    let id = world.append(world.leader().unwrap(), batches[1], Ack::Committed, false);
    offsets(world.wait(id));

    world.resume(old);
    let conditional = world.batch(&[Plain(2)], None, Some(2));
    for id in [batches[2], conditional].map(|batch| world.append(old, batch, Ack::Committed, false))
    {
        assert_eq!(refusal(world.wait(id)), None);
    }
}

#[test]
fn leader_only_acknowledgement_waits_for_the_leaders_sync_and_nothing_else() {
    let (mut world, leader, _) = cluster(Majority);
    world.isolate(leader);
    world.hang_disk(leader, true);
    let batch = world.batch(&[Plain(1)], None, None);
    let id = world.append(leader, batch, Ack::Leader, false);
    world.run_for(ms(100));
    assert!(world.answer(id).is_none());
    world.hang_disk(leader, false);
    assert_eq!(offsets(world.wait(id)), 0..1);
    assert_eq!(world.mark(leader), 0);
}

#[test]
fn leader_refuses_appends_as_not_stored_while_too_much_is_uncommitted() {
    let mut setup = Setup::new(3, Majority);
    setup.config.max_pending_bytes = 1000;
    let (mut world, leader, _) = three(setup);
    let ids = [600, 601, 602].map(|size| world.submit(leader, &[Plain(size)]));
    assert_eq!(refusal(world.wait(ids[2])), Some(ErrorKind::Unavailable));
    assert_eq!(offsets(world.wait(ids[1])), 1..2);
    assert_eq!(world.commit(&[Plain(603)]), 2..3);
}

#[test]
fn appends_and_linearizable_reads_go_on_while_the_coordinator_is_unreachable() {
    for rule in RULES {
        let (mut world, _, [follower, _]) = cluster(rule);
        let epoch = world.record().epoch;
        world.isolate_coordinator();
        for _ in 0..10 {
            world.run_for(ms(2000));
            world.fill(1);
        }
        if rule == Majority {
            world.kill(follower);
            world.start(follower);
        }
        assert_eq!(world.agreed_log().len(), 10);
        assert_eq!(world.ask(Request::ConfirmMark).unwrap(), Reply::Mark(10.into()));
        assert_eq!(world.record().epoch, epoch);
    }
}

#[test]
fn followers_that_a_burst_puts_far_behind_stay_in_sync() {
    let mut setup = Setup { segment_bytes: 1 << 20, ..Setup::new(3, InSync) };
    setup.config.max_lag = ms(2000);
    let (mut world, leader, followers) = three(setup);
    followers.into_iter().for_each(|node| world.slow_disk(node, ms(40)));
    for _ in 0..4 {
        let ids: Vec<_> = (0..150).map(|_| world.submit(leader, &[Plain(1); 20])).collect();
        world.run_for(ms(100));
        for node in followers {
            assert!(world.end(leader).offset - world.end(node).offset > 1000);
        }
        offsets(world.wait(ids[149]));
    }
    assert_eq!(world.tally().get("in_sync_changes"), 0);
}

#[test]
fn follower_that_fetches_but_never_gains_leaves_the_in_sync_set_and_returns_when_it_does() {
    let mut setup = Setup { segment_bytes: 1 << 20, ..Setup::new(3, InSync) };
    setup.config.max_lag = ms(2000);
    let (mut world, leader, [slow, quick]) = three(setup);
    world.slow_disk(slow, ms(400));
    for _ in 0..250 {
        world.submit(leader, &[Plain(800)]);
        world.run_for(ms(20));
    }
    assert!(!world.in_sync(slow) && world.in_sync(quick));
    assert!(world.why_behind(slow).contains("has not caught up"), "{}", world.why_behind(slow));
    assert_eq!(world.mark(leader), 250);
    world.slow_disk(slow, ms(0));
    world.run_until("it is back", |world| world.in_sync(slow));
}

#[test]
fn dead_follower_is_waited_for_until_the_coordinator_has_stored_its_removal() {
    let (mut world, leader, [dead, _]) = cluster(InSync);
    world.delay(leader, 0, ms(600));
    world.kill(dead);
    let id = world.submit(leader, &[Plain(1)]);
    world.run_for(ms(550));
    assert!(world.in_sync(dead) && world.answer(id).is_none());
    assert_eq!(offsets(world.wait(id)), 0..1);
    assert!(!world.in_sync(dead));
}
