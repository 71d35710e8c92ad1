//! Random histories of members that come and go, lose answers, and see coordinators fail with any
//! part of a round stored. Afterwards every prefix of the records is replayed.

use fastrand::Rng;

use super::*;

const SEEDS: u64 = 60;

/// Sends a request. Now and then the coordinator fails with part of its records stored, or the
/// answer is lost.
fn send(bench: &mut Bench, rng: &mut Rng, request: Request, is_calm: bool) -> Option<RequestId> {
    let (stored, answered) = (bench.log.len(), bench.replies.clone());
    let id = bench.send(request);
    match rng.u8(..20) {
        _ if is_calm => Some(id),
        0 => {
            bench.log.truncate(rng.usize(stored..=bench.log.len()));
            bench.replies = answered;
            bench.fail_over();
            None
        }
        1 => None,
        _ => Some(id),
    }
}

fn for_each_prefix(bench: &Bench, check: impl Fn(Description)) {
    for end in 0..=bench.log.len() {
        let coordinator = replay(&bench.log[..end], &bench.topics, bench.now());
        coordinator.kafka_view(&|_| true).describe(GROUP).into_iter().for_each(&check);
    }
}

#[derive(Default)]
struct Consumer {
    id: String,
    epoch: i32,
    owned: BTreeSet<LogKey>,
    /// What it was last told to own. It takes its time over giving up the rest.
    told: BTreeSet<LogKey>,
    is_unsure: bool,
}

#[test]
fn no_two_consumers_own_a_partition_at_any_time_or_in_any_prefix_of_the_records() {
    for seed in 0..SEEDS {
        let (mut bench, mut rng, mut consumers) = (Bench::new(), Rng::with_seed(seed), Vec::new());
        for step in 0..300 {
            let is_calm = step >= 200;
            if consumers.is_empty() || !is_calm && consumers.len() < 5 && rng.u8(..10) == 0 {
                consumers.push(Consumer { id: step.to_string(), ..Consumer::default() });
            }
            if !is_calm && rng.u8(..50) == 0 {
                bench.set_topic("b", B, bench.topics["b"].partitions + 1);
            }
            let at = rng.usize(..consumers.len());
            let consumer = &mut consumers[at];
            if !is_calm && rng.u8(..20) == 0 {
                bench.send(Request::ConsumerHeartbeat(heartbeat(&consumers.remove(at).id, -1)));
                continue;
            }
            if rng.bool() {
                consumer.owned.clone_from(&consumer.told);
            }
            let mut request = owning(&consumer.id, consumer.epoch, &consumer.owned);
            if consumer.epoch == 0 || consumer.is_unsure {
                (request.rebalance_timeout, request.topics) =
                    (Some(REBALANCE), Some(names(&["a", "b"])));
            }
            let asked = send(&mut bench, &mut rng, Request::ConsumerHeartbeat(request), is_calm);
            consumer.is_unsure = asked.is_none();
            match asked.and_then(|id| bench.replies.remove(&id)) {
                Some(Ok(Reply::Consumer(reply))) => {
                    consumer.epoch = reply.epoch;
                    reply.assignment.into_iter().for_each(|it| consumer.told = it);
                    consumer.owned.extend(&consumer.told);
                }
                None => {}
                other => panic!("seed {seed}: {other:?}"),
            }
            let owned = Vec::from_iter(consumers.iter().flat_map(|it| &it.owned));
            assert_eq!(owned.len(), BTreeSet::from_iter(&owned).len(), "seed {seed}");
        }
        let owned = consumers.iter().map(|it| it.owned.len() as u32).sum::<u32>();
        assert_eq!(owned, 4 + bench.topics["b"].partitions, "seed {seed}");
        for_each_prefix(&bench, |group| {
            assert!(group.members.iter().all(|it| it.epoch <= group.epoch), "seed {seed}");
            let topics = group.members.iter().flat_map(|it| &it.assigned);
            let owned = Vec::from_iter(
                topics.flat_map(|it| it.partitions.iter().map(|index| it.id.log(*index))),
            );
            assert_eq!(owned.len(), BTreeSet::from_iter(&owned).len(), "seed {seed}");
        });
    }
}

struct ClassicMember {
    sender: Sender,
    /// Set between its join and its sync.
    joined: Option<Joined>,
    is_stable: bool,
    /// Its request, and since when it waits.
    waiting: Option<(RequestId, Duration)>,
}

#[test]
fn a_generation_has_one_leader_and_one_set_of_assignments_in_any_prefix_of_the_records() {
    for seed in 0..SEEDS {
        let (mut bench, mut rng, mut members) = (Bench::new(), Rng::with_seed(seed), Vec::new());
        let mut generations = BTreeMap::new();
        for step in 0..800 {
            let is_calm = step >= 400;
            if members.is_empty() || !is_calm && members.len() < 4 && rng.u8(..20) == 0 {
                let sender =
                    Sender { instance: rng.bool().then(|| step.to_string()), ..outsider() };
                members.push(ClassicMember {
                    sender,
                    joined: None,
                    is_stable: false,
                    waiting: None,
                });
            }
            bench.pass(Duration::from_millis(200));
            let at = rng.usize(..members.len());
            if !is_calm && rng.u8(..40) == 0 {
                let leaver = members.remove(at).sender;
                send(&mut bench, &mut rng, Request::Leave(vec![leaver]), is_calm);
                continue;
            }
            let member = &mut members[at];
            if let Some((id, since)) = member.waiting {
                match bench.replies.remove(&id) {
                    None if bench.elapsed < since + SESSION / 2 => continue,
                    Some(Ok(Reply::MemberIdRequired(id))) => member.sender.member = id,
                    Some(Ok(Reply::Joined(joined))) => {
                        let known =
                            generations.entry(joined.generation).or_insert(joined.leader.clone());
                        let seat = |id: &str| {
                            id.strip_prefix("client")
                                .unwrap_or(id.split('-').next().unwrap())
                                .to_owned()
                        };
                        assert_eq!(seat(known), seat(&joined.leader), "seed {seed}");
                        (member.sender.member, member.sender.epoch) =
                            (joined.member.clone(), joined.generation);
                        member.joined = Some(joined);
                    }
                    Some(Ok(Reply::Synced(synced))) => {
                        let generation = format!(" {}", member.sender.epoch);
                        assert!(synced.assignment.ends_with(generation.as_bytes()), "seed {seed}");
                        member.is_stable = true;
                    }
                    Some(Ok(_)) => {}
                    Some(Err(Code::UnknownMemberId)) => {
                        (member.sender.member, member.is_stable) = ("".into(), false)
                    }
                    _ => member.is_stable = false,
                }
            }
            let request = match member.joined.take() {
                Some(joined) => sync(&member.sender, &joined),
                None if member.is_stable => Request::Heartbeat(member.sender.clone()),
                None => Request::Join(Join {
                    sender: member.sender.clone(),
                    can_repeat_with_id: true,
                    ..join(step)
                }),
            };
            member.waiting =
                send(&mut bench, &mut rng, request, is_calm).map(|id| (id, bench.elapsed));
        }
        let group = bench.describe();
        assert_eq!(
            (group.listing.state, group.members.len()),
            (State::Stable, members.len()),
            "seed {seed}"
        );
        for_each_prefix(&bench, |group| {
            let generation = format!(" {}", group.epoch);
            let is_assigned =
                group.members.iter().all(|it| it.assignment.ends_with(generation.as_bytes()));
            assert!(group.listing.state != State::Stable || is_assigned, "seed {seed}");
        });
    }
}
