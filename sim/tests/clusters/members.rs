//! Adding, removing and replacing members.

use log_replica::protocol::{NodeId, Reply, Request, Role, Standing};

use crate::script::Item::Plain;
use crate::script::*;

fn standing(world: &World, node: u64) -> Option<Standing> {
    world.record().members.get(&NodeId(node)).map(|member| member.standing)
}

#[test]
fn new_member_is_a_learner_until_it_has_caught_up() {
    for rule in RULES {
        let (mut world, ..) = cluster(rule);
        world.fill(50);
        world.start(4);
        world.run_for(ms(500));
        assert!(world.status(4).problem.unwrap().contains("no member 4"));
        world.slow_disk(4, ms(300));
        let id = world.add(4);
        assert_eq!(world.wait(id).unwrap(), Reply::Done);
        world.run_until("it copies", |world| world.why_behind(4).contains("new and catching up"));
        world.fill(1);
        assert_eq!(standing(&world, 4), Some(Standing::Learner));
        world.run_until("it votes", |world| standing(world, 4) == Some(Standing::Voter));
        assert_eq!(world.replica(4).synced_position().offset.0, 51);
    }
}

#[test]
fn member_that_is_always_a_moment_behind_is_promoted_under_load() {
    let (mut world, leader, _) = cluster(Majority);
    world.delay(leader, 4, ms(60));
    world.start_producers(2, ms(10));
    world.start(4);
    world.add(4);
    world.run_for(ms(2000));
    assert_eq!(standing(&world, 4), Some(Standing::Voter));
}

#[test]
fn committed_entry_survives_when_members_that_lack_it_are_added_and_the_leader_dies() {
    for added in [&[4][..], &[4, 5]] {
        let (mut world, old, [holder, other]) = cluster(Majority);
        world.cut(old, other);
        world.commit(&[Plain(1)]);
        for &node in added {
            world.cut(old, node);
            world.start(node);
            let id = world.add(node);
            world.wait(id).unwrap();
        }
        world.run_for(ms(500));
        world.kill(old);
        world.pause(holder);
        world.heal();
        world.run_for(ms(5000));
        assert_eq!(world.leader(), None);
        world.resume(holder);
        assert_eq!(world.settle(), holder);
        assert!(added.iter().all(|&node| world.read(node) == [(0, Plain(1))]));
    }
}

#[test]
fn nothing_is_lost_whenever_the_leader_dies_during_a_change_of_members() {
    for (moment, rule) in (0..30).zip(RULES.into_iter().cycle()) {
        let (mut world, old, [removed, _]) = three(Setup { seed: moment, ..Setup::new(3, rule) });
        world.start(4);
        world.start_producers(1, ms(20));
        world.delay(old, 0, ms(moment % 3 * 20));
        world.add(4);
        world.run_for(ms(moment * 5));
        world.request(old, Request::RemoveMember { id: NodeId(removed) });
        world.run_for(ms(moment % 7));
        world.power_cut(old);
        world.run_for(ms(1500));
        world.start(old);
        let leader = world.settle();
        assert!(world.mark(leader) > 0);
        assert_eq!(world.read(old), world.read(leader));
    }
}

#[test]
fn removed_node_that_keeps_running_disturbs_nobody() {
    for rule in RULES {
        let (mut world, leader, [removed, other]) = cluster(rule);
        world.isolate(removed);
        world.ask(Request::RemoveMember { id: NodeId(removed) }).unwrap();
        world.fill(1);
        let epoch = world.record().epoch;
        world.heal();
        world.run_for(ms(10_000));
        assert_eq!((world.status(removed).role, world.record().epoch), (Role::Outsider, epoch));

        // Nor does it help to make a quorum.
        world.kill(leader);
        world.run_for(ms(5000));
        assert_eq!((world.leader(), world.mark(other)), (None, 1));
    }
}

#[test]
fn leader_that_is_to_be_removed_hands_over_first() {
    let (mut world, old, _) = cluster(Majority);
    let remove = || Request::RemoveMember { id: NodeId(old) };
    assert_eq!(refusal(world.ask(remove())), None);
    assert_eq!(world.ask(remove()).unwrap(), Reply::Done);
    assert_eq!(standing(&world, old), None);
    world.fill(1);
}

#[test]
fn removal_that_would_leave_no_live_quorum_is_refused() {
    for rule in RULES {
        let (mut world, _, [dead, live]) = cluster(rule);
        world.kill(dead);
        world.fill(1);
        let answer = world.ask(Request::RemoveMember { id: NodeId(live) });
        assert_eq!(refusal(answer), Some(ErrorKind::Unavailable));
        world.fill(1);
    }
}

#[test]
fn moved_member_is_reached_at_its_new_address() {
    let (mut world, _, [moved, other]) = cluster(Majority);
    world.fill(3);
    world.kill(moved);
    let request = |id, to| Request::MoveMember { id: NodeId(id), address: format!("node:{to}") };
    assert_eq!(refusal(world.ask(request(moved, other))), Some(ErrorKind::InvalidInput));
    assert_eq!(refusal(world.ask(request(9, 4))), Some(ErrorKind::InvalidInput));
    world.ask(request(moved, 4)).unwrap();
    let disk = world.disk(moved).snapshot();
    world.wipe(moved);
    world.replace_disk(4, disk);
    world.rename(4, moved);
    world.start(4);
    world.fill(1);
    world.run_until("it catches up", |world| world.mark(4) == 4);
}

#[test]
fn wiped_follower_is_not_counted_when_a_request_to_put_it_in_sync_lands_late() {
    let (mut world, old, [wiped, other]) = cluster(InSync);
    world.kill(wiped);
    world.commit(&[Plain(1)]);
    world.delay(old, 0, ms(500));
    world.start(wiped);
    world.run_for(ms(400));
    assert!(world.mark(wiped) == 1 && !world.in_sync(wiped));
    world.wipe(wiped);
    world.kill(old);
    world.start(wiped);
    // Only the wiped node could now take an epoch.
    world.cut(other, 0);
    world.run_until("the request lands", |world| world.in_sync(wiped));
    let epoch = world.record().epoch;
    world.run_for(ms(10_000));
    assert_eq!(world.record().epoch, epoch);
    world.heal();
    assert_eq!(world.await_leader(), other);
    assert_eq!(world.agreed_log(), [Plain(1)]);
}

#[test]
fn cluster_waits_rather_than_let_a_wiped_node_outvote_the_only_holder_of_an_entry() {
    let (mut world, holder, [wiped, behind]) = cluster(Majority);
    world.isolate(behind);
    world.commit(&[Plain(1)]);
    world.kill(holder);
    world.wipe(wiped);
    world.heal();
    world.start(wiped);
    world.run_for(ms(20_000));
    assert_eq!(world.leader(), None);
    assert_eq!(world.agreed_log(), [Plain(1)]);
}

#[test]
fn node_restored_from_an_old_backup_joins_as_a_new_member_and_catches_up() {
    for rule in RULES {
        let (mut world, _, [node, _]) = cluster(rule);
        world.fill(10);
        world.settle();
        let backup = world.backup(node);
        world.fill(10);
        let identity = |world: &World| world.record().members[&NodeId(node)].identity;
        let before = identity(&world);
        world.replace_disk(node, backup);
        world.start(node);
        world.run_until("it is admitted", |world| identity(world) != before);
        assert_eq!(standing(&world, node), Some(Standing::Replacing));
        assert_eq!(world.agreed_log().len(), 20);
    }
}

#[test]
fn old_copy_of_a_directory_that_keeps_its_identity_loses_its_vote_until_it_has_caught_up() {
    let (mut world, _, [node, _]) = cluster(Majority);
    world.fill(1);
    world.settle();
    let copy = world.disk(node).snapshot();
    copy.kill();
    world.fill(30);
    world.settle();
    world.replace_disk(node, copy);
    world.start(node);
    world.run_until("it is demoted", |world| standing(world, node) == Some(Standing::Replacing));
    assert_eq!(world.agreed_log().len(), 31);
}

#[test]
fn node_that_has_lost_its_log_but_not_its_own_file_is_taken_for_wiped() {
    let (mut world, _, [node, _]) = cluster(Majority);
    world.fill(3);
    world.kill(node);
    let disk = world.disk(node);
    let files = disk.files().into_iter().filter(|(path, _)| !path.ends_with("node"));
    files.for_each(|(path, _)| disk.delete(path));
    world.start(node);
    world.run_until("it is demoted", |world| standing(world, node) == Some(Standing::Replacing));
    assert_eq!(world.agreed_log().len(), 3);
}

#[test]
fn catching_up_is_throttled_only_while_appends_go_on() {
    let catch_up = |is_busy: bool| {
        let mut setup = Setup::new(3, Majority);
        setup.config.catch_up_bytes_per_second = 10_000;
        let (mut world, leader, [late, _]) = three(setup);
        world.kill(late);
        for _ in 0..50 {
            world.commit(&[Plain(1000)]);
        }
        world.run_for(ms(1000));
        world.start(late);
        let began = world.now();
        while world.mark(late) < 50 {
            let id = is_busy.then(|| world.submit(leader, &[Plain(1)]));
            world.run_for(ms(20));
            assert!(id.is_none_or(|id| matches!(world.answer(id), Some(Ok(_)))));
        }
        (world.now() - began).as_millis()
    };
    assert!((4000..8000).contains(&catch_up(true)));
    assert!(catch_up(false) < 1000);
}
