//! Who leads, and what survives a change of leader.

use log_replica::protocol::{NodeId, Reply, Request, Role};

use crate::script::Item::Plain;
use crate::script::*;

#[test]
fn follower_that_has_not_heard_the_mark_keeps_the_entry_through_restart_and_election() {
    let (mut world, old, [holder, other]) = cluster(Majority);
    world.isolate(other);
    world.commit(&[Plain(1)]);
    world.isolate(old);
    world.run_for(ms(20));
    assert_eq!((world.mark(holder), world.end(holder).offset.0), (0, 1));
    world.power_cut(holder);
    world.start(holder);
    world.kill(old);
    world.heal();
    assert_eq!(world.await_leader(), holder);
    assert_eq!(world.agreed_log(), [Plain(1)]);
}

/// Lets another node be elected, and cuts it off before its marker leaves it.
fn elect_in_isolation(world: &mut World, cut_off: u64) -> u64 {
    world.heal();
    world.isolate(cut_off);
    let owner = world.await_marker();
    world.isolate(owner);
    world.run_for(ms(5));
    owner
}

#[test]
fn logs_end_identical_after_two_leaders_take_turns_writing_alone() {
    let (mut world, first, _) = cluster(Majority);
    world.fill(1);
    world.settle();
    world.isolate(first);
    let mut writer = first;
    for turn in 0..6 {
        let end = world.end(writer).offset;
        world.submit(writer, &[Plain(turn)]);
        world.run_for(ms(20));
        assert_eq!(world.end(writer).offset, end + 1);
        writer = elect_in_isolation(&mut world, writer);
        assert_eq!(writer == first, turn % 2 == 1);
    }
    world.heal();
    assert_eq!(world.agreed_log(), [Plain(100), Plain(0), Plain(2), Plain(4)]);
    assert!(world.tally().get("truncations") >= 1);
}

#[test]
fn no_round_of_truncation_leaves_part_of_a_batch() {
    let (mut world, first, _) = cluster(Majority);
    world.isolate(first);
    world.submit(first, &[Plain(1); 3]);
    let second = elect_in_isolation(&mut world, first);
    world.submit(second, &[Plain(2)]);
    assert_eq!(elect_in_isolation(&mut world, second), first);
    assert_eq!(elect_in_isolation(&mut world, first), second);
    world.heal();
    world.run_until("it cuts", |world| world.status(first).counters.truncations == 1);
    assert_eq!(world.end(first).offset.0, 3);
    assert_eq!(world.agreed_log(), [Plain(2)]);
    assert_eq!(world.status(first).counters.truncations, 2);
}

#[test]
fn old_entry_copied_to_a_majority_is_not_committed_before_the_marker_is_held() {
    let mut setup = Setup::new(3, Majority);
    setup.config.fetch_bytes = 1;
    let (mut world, first, _) = three(setup);
    world.isolate(first);
    world.submit(first, &[Plain(1)]);
    world.submit(first, &[Plain(2)]);
    let rival = elect_in_isolation(&mut world, first);
    let third = 6 - first - rival;
    world.heal();
    world.isolate(rival);
    world.run_until("the old entry is copied", |world| world.end(third).offset.0 > 0);
    world.cut(first, third);
    world.run_for(ms(100));
    assert_eq!(world.replica(third).synced_position().offset.0, 1);
    assert_eq!(world.mark(first), 0);

    world.kill(first);
    world.heal();
    assert_eq!(world.await_leader(), rival);
    world.commit(&[Plain(3)]);
    assert_eq!(world.agreed_log(), [Plain(3)]);
}

#[test]
fn follower_that_has_received_the_marker_but_not_synced_it_is_not_counted() {
    for rule in RULES {
        let (mut world, old, _) = cluster(rule);
        world.kill(old);
        let owner = world.await_marker();
        let follower = 6 - old - owner;
        world.hang_disk(follower, true);
        world.run_for(ms(20));
        let id = world.submit(owner, &[Plain(1)]);
        world.run_for(ms(500));
        assert_eq!(world.status(owner).role, Role::Candidate);
        world.power_cut(follower);
        world.run_for(ms(100));
        assert!(!matches!(world.answer(id), Some(Ok(_))));
        assert_eq!((world.leader(), world.mark(owner)), (None, 0));
        world.hang_disk(follower, false);
        world.agreed_log();
    }
}

#[test]
fn leader_that_resumes_after_being_replaced_acknowledges_and_confirms_nothing() {
    for rule in RULES {
        let (mut world, old, _) = cluster(rule);
        world.pause(old);
        let append = world.submit(old, &[Plain(1)]);
        world.run_until("it is replaced", |world| world.leader().is_some_and(|new| new != old));
        world.isolate(old);
        world.commit(&[Plain(2)]);
        let read = world.request(old, Request::ConfirmMark);
        world.resume(old);
        assert_eq!(refusal(world.wait(append)), Some(ErrorKind::OutcomeUnknown));
        assert_eq!(refusal(world.wait(read)), None);
        world.heal();
        assert_eq!(world.agreed_log(), [Plain(2)]);
    }
}

#[test]
fn fresh_leader_does_not_answer_for_the_mark_until_it_cannot_go_back() {
    for rule in RULES {
        let (mut world, old, _) = cluster(rule);
        world.fill(3);
        world.isolate(old);
        let new = world.await_marker();
        let follower = 6 - old - new;
        world.slow_disk(follower, ms(200));
        world.run_for(ms(50));
        assert!(world.mark(new) < 3);
        assert_eq!(world.status(new).leader, None);
        let read = world.request(new, Request::ConfirmMark);
        assert_eq!(world.wait(read).unwrap(), Reply::Mark(3.into()));
    }
}

#[test]
fn leader_that_loses_an_entry_it_has_sent_never_resumes_its_epoch() {
    for rule in RULES {
        let (mut world, old, [holder, other]) = cluster(rule);
        let epoch = world.record().epoch;
        world.hang_disk(old, true);
        world.cut(old, other);
        world.submit(old, &[Plain(1)]);
        world.run_for(ms(20));
        assert_eq!(world.end(holder).offset.0, 1);
        world.power_cut(old);
        world.hang_disk(old, false);
        world.heal();
        world.start(old);
        assert_eq!(world.end(old).offset.0, 0);
        let id = world.submit(old, &[Plain(2)]);
        assert_eq!(refusal(world.wait(id)), None);
        world.commit(&[Plain(3)]);
        assert!(world.record().epoch > epoch);
        assert_eq!(world.agreed_log().last(), Some(&Plain(3)));
    }
}

#[test]
fn last_in_sync_follower_is_elected_when_the_leaders_disk_is_lost() {
    let (mut world, old, [first, last]) = cluster(InSync);
    world.commit(&[Plain(1)]);
    world.kill(first);
    world.commit(&[Plain(2)]);
    world.kill(last);
    world.run_for(ms(20));
    let id = world.submit(old, &[Plain(3)]);
    assert_eq!(refusal(world.wait(id)), Some(ErrorKind::Unavailable));
    world.run_for(ms(2000));
    assert!(world.in_sync(last));

    world.wipe(old);
    world.start(old);
    world.start(first);
    world.run_for(ms(5000));
    assert_eq!(world.leader(), None);
    world.start(last);
    assert_eq!(world.await_leader(), last);
    world.commit(&[Plain(4)]);
    assert_eq!(world.agreed_log(), [Plain(1), Plain(2), Plain(4)]);
}

#[test]
fn healthy_leader_stays_when_a_follower_is_cut_off_in_one_direction_or_both() {
    for rule in RULES {
        let (mut world, leader, [follower, _]) = cluster(rule);
        let epoch = world.record().epoch;
        let (out, back) = ((leader, follower), (follower, leader));
        for links in [&[out][..], &[back], &[out, back], &[]] {
            match links {
                [] => world.isolate(follower),
                _ => links.iter().for_each(|&(from, to)| world.cut(from, to)),
            }
            world.run_for(ms(15_000));
            world.fill(1);
            world.heal();
            world.settle();
        }
        assert_eq!((world.leader(), world.record().epoch), (Some(leader), epoch));
    }
}

#[test]
fn leader_whose_links_work_in_one_direction_only_is_replaced() {
    for (rule, is_deaf) in RULES.into_iter().flat_map(|rule| [(rule, true), (rule, false)]) {
        let (mut world, old, followers) = cluster(rule);
        for node in followers {
            let (from, to) = if is_deaf { (node, old) } else { (old, node) };
            world.cut(from, to);
        }
        world.run_until("it is replaced", |world| world.leader().is_some_and(|new| new != old));
        world.fill(1);
    }
}

#[test]
fn another_node_takes_over_when_the_leaders_disk_hangs() {
    for rule in RULES {
        let (mut world, old, _) = cluster(rule);
        world.hang_disk(old, true);
        let id = world.submit(old, &[Plain(1)]);
        assert_eq!(refusal(world.wait(id)), Some(ErrorKind::OutcomeUnknown));
        world.commit(&[Plain(2)]);
        assert_ne!(world.leader(), Some(old));
        assert!(world.status(old).problem.unwrap().contains("hangs"));
    }
}

#[test]
fn another_node_takes_over_when_the_leaders_disk_fills() {
    for rule in RULES {
        let (mut world, old, _) = cluster(rule);
        world.fill(1);
        world.fill_disk(old, true);
        let id = world.submit(old, &[Plain(100_000)]);
        assert_eq!(refusal(world.wait(id)), Some(ErrorKind::Full));
        world.run_until("it is replaced", |world| world.leader().is_some_and(|new| new != old));
        assert_eq!(world.commit(&[Plain(100_000)]), 1..2);
        world.run_until("the report says so", |world| world.why_behind(old).contains("full"));
        world.fill_disk(old, false);
        assert_eq!(world.agreed_log().len(), 2);
    }
}

/// The simulated time from a fault on the leader to the next commit.
fn failover(
    seed: u64,
    rule: log_replica::protocol::CommitRule,
    fault: fn(&mut World, u64),
) -> u128 {
    let (mut world, old, _) = three(Setup { seed, ..Setup::new(3, rule) });
    world.run_for(ms(seed * 13));
    world.fill(1);
    let began = world.now();
    fault(&mut world, old);
    world.run_until("it is replaced", |world| world.leader().is_some_and(|new| new != old));
    world.fill(1);
    (world.now() - began).as_millis()
}

#[test]
fn killed_leader_is_replaced_at_once_and_a_frozen_one_within_a_second() {
    for (seed, rule) in (0..16).zip(RULES.into_iter().cycle()) {
        let (killed, frozen) =
            (failover(seed, rule, World::kill), failover(seed, rule, World::pause));
        assert!(killed < 100 && frozen < 1000, "seed {seed}: {killed} ms and {frozen} ms");
    }
}

#[test]
fn slow_disks_jumping_clocks_and_a_stall_of_every_node_cause_no_election() {
    let (mut world, leader, _) = cluster(Majority);
    let epoch = world.record().epoch;
    world.start_producers(2, ms(100));
    (1..=3).for_each(|node| world.slow_disk(node, ms(1500)));
    for node in 1..=3 {
        world.jump_clock(node, 100_000);
        world.run_for(ms(2000));
        world.jump_clock(node, -200_000);
    }
    (1..=3).for_each(|node| world.pause(node));
    world.run_for(ms(5000));
    (1..=3).for_each(|node| world.resume(node));
    assert_eq!((world.settle(), world.record().epoch), (leader, epoch));
}

#[test]
fn transfer_moves_leadership_without_leaving_an_append_in_doubt() {
    for rule in RULES {
        let (mut world, old, [heir, dead]) = cluster(rule);
        let append = world.submit(old, &[Plain(1)]);
        let to = |node| Request::TransferLeader { to: NodeId(node) };
        assert_eq!(world.ask(to(heir)).unwrap(), Reply::Done);
        assert_eq!((offsets(world.wait(append)), world.await_leader()), (0..1, heir));

        world.kill(dead);
        world.run_for(ms(100));
        assert_eq!(refusal(world.ask(to(dead))), Some(ErrorKind::Unavailable));
        assert_eq!(refusal(world.ask(to(9))), Some(ErrorKind::InvalidInput));
        world.fill(1);
    }
}

#[test]
fn node_that_has_handed_over_never_stands_again() {
    let (mut world, old, _) = cluster(Majority);
    assert_eq!(world.ask(Request::HandOver).unwrap(), Reply::Done);
    let heir = world.settle();
    assert_ne!(heir, old);
    world.kill(heir);
    assert_eq!(world.await_leader(), 6 - old - heir);
}
