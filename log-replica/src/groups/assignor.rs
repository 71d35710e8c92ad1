//! Chooses an owner for each partition, and moves as few as it must.
//!
//! Afterwards no member has two partitions more than another that could take one of them. Among the
//! moves that get there, it prefers those that even out a topic too.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::topics::{LogKey, TopicId};

type Topics = BTreeSet<TopicId>;

/// Who has what so far. Members are known by their place in the list.
struct Shares<'a> {
    members: &'a [&'a Topics],
    held: Vec<BTreeMap<TopicId, Vec<u32>>>,
    loads: Vec<usize>,
    /// The members that read the same topics, each after its load. Usually there is one such set.
    alike: BTreeMap<&'a Topics, BTreeSet<(usize, usize)>>,
}

impl Shares<'_> {
    fn set_load(&mut self, member: usize, load: usize) {
        let old = std::mem::replace(&mut self.loads[member], load);
        let alike = self.alike.get_mut(self.members[member]).expect("every member is listed");
        alike.remove(&(old, member));
        alike.insert((load, member));
    }

    fn give(&mut self, member: usize, key: LogKey) {
        self.held[member].entry(key.topic).or_default().push(key.index);
        self.set_load(member, self.loads[member] + 1);
    }

    /// The least loaded member that reads any of `topics`.
    fn least(&self, topics: impl Iterator<Item = TopicId> + Clone) -> Option<usize> {
        let readers =
            self.alike.iter().filter(|(read, _)| topics.clone().any(|id| read.contains(&id)));
        readers.filter_map(|(_, members)| members.first()).min().map(|&(_, member)| member)
    }

    /// Moves one partition away from `from`, if that evens things out.
    fn relieve(&mut self, from: usize) -> Option<()> {
        let topics = self.held[from].iter().filter(|(_, held)| !held.is_empty()).map(|it| *it.0);
        let to = self.least(topics.clone()).filter(|&to| self.loads[to] + 1 < self.loads[from])?;
        let count = |member: usize, id| self.held[member].get(&id).map_or(0, Vec::len) as i64;
        let topics = topics.filter(|id| self.members[to].contains(id));
        let topic = topics.max_by_key(|&id| count(from, id) - count(to, id))?;
        let index = self.held[from].get_mut(&topic)?.pop()?;
        self.set_load(from, self.loads[from] - 1);
        self.give(to, topic.log(index));
        Some(())
    }
}

/// `members` has the topics that each reads, and `topics` how many partitions each has. `kept` says
/// who has a partition so far; a member's later ones are the first to move.
pub(super) fn assign(
    members: &[&Topics],
    topics: &BTreeMap<TopicId, u32>,
    kept: impl Iterator<Item = (LogKey, usize)>,
) -> BTreeMap<LogKey, usize> {
    let (held, loads) = (vec![BTreeMap::new(); members.len()], vec![0; members.len()]);
    let mut shares = Shares { members, held, loads, alike: BTreeMap::new() };
    for (member, read) in members.iter().enumerate() {
        shares.alike.entry(read).or_default().insert((0, member));
    }
    let exists = |key: &LogKey| topics.get(&key.topic).is_some_and(|count| key.index < *count);
    let mut placed = BTreeSet::new();
    for (key, member) in kept.filter(|(key, _)| exists(key)) {
        placed.insert(key);
        shares.give(member, key);
    }
    // Topics that few members read go first, since there is the least choice for them.
    let mut order: Vec<_> = topics.iter().collect();
    order.sort_by_cached_key(|(id, _)| members.iter().filter(|read| read.contains(id)).count());
    for (&id, &count) in order {
        for key in (0..count).map(|index| id.log(index)).filter(|key| !placed.contains(key)) {
            shares.least([id].into_iter()).into_iter().for_each(|member| shares.give(member, key));
        }
    }
    loop {
        let by_load = |shares: &Shares, member| (Reverse(shares.loads[member]), member);
        let mut givers = BTreeSet::from_iter((0..members.len()).map(|it| by_load(&shares, it)));
        let mut has_moved = false;
        while let Some((_, from)) = givers.pop_first() {
            if shares.relieve(from).is_some() {
                givers.insert(by_load(&shares, from));
                has_moved = true;
            }
        }
        if !has_moved {
            break;
        }
    }
    let mut owners = BTreeMap::new();
    for (member, held) in shares.held.iter().enumerate() {
        for (id, indexes) in held {
            owners.extend(indexes.iter().map(|&index| (id.log(index), member)));
        }
    }
    owners
}

/// Gives each reader of a topic one run of its partitions, in the members' order. So where topics
/// have the same readers and as many partitions, partitions of one number have one owner.
pub(super) fn assign_ranges(
    members: &[&Topics],
    topics: &BTreeMap<TopicId, u32>,
) -> BTreeMap<LogKey, usize> {
    let mut owners = BTreeMap::new();
    for (id, &count) in topics {
        let readers = Vec::from_iter((0..members.len()).filter(|&it| members[it].contains(id)));
        let mut indexes = 0..count;
        for (at, &member) in readers.iter().enumerate() {
            let share = indexes.len().div_ceil(readers.len() - at);
            owners.extend(indexes.by_ref().take(share).map(|index| (id.log(index), member)));
        }
    }
    owners
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loads(owners: &BTreeMap<LogKey, usize>, members: usize) -> Vec<usize> {
        (0..members).map(|member| owners.values().filter(|it| **it == member).count()).collect()
    }

    #[test]
    fn a_join_moves_only_the_newcomers_share_and_a_leave_only_the_leavers() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let topics: BTreeMap<_, _> =
                (0..rng.u64(1..4)).map(|id| (TopicId(id), rng.u32(1..30))).collect();
            let (read, total) = (topics.keys().copied().collect(), topics.values().sum::<u32>());
            let (mut owners, mut count) = (BTreeMap::new(), 0);
            for _ in 0..20 {
                let joins = count < 2 || rng.bool();
                count = if joins { count + 1 } else { count - 1 };
                owners.retain(|_, member| *member < count);
                let new = assign(&vec![&read; count], &topics, owners.clone().into_iter());
                let moved = owners.iter().filter(|(key, old)| new[key] != **old).count();
                let share = if joins && count > 1 { total as usize / count } else { 0 };
                assert_eq!((new.len(), moved), (total as usize, share), "seed {seed}");
                let loads = loads(&new, count);
                assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
                owners = new;
            }
        }
    }

    #[test]
    fn a_newcomer_takes_a_share_of_each_topic() {
        let topics = BTreeMap::from([(TopicId(1), 4), (TopicId(2), 4)]);
        let read = topics.keys().copied().collect();
        let alone = assign(&[&read], &topics, [].into_iter());
        let shared = assign(&[&read, &read], &topics, alone.into_iter());
        let taken = |id: TopicId| shared.range(id.logs()).filter(|it| *it.1 == 1).count();
        assert_eq!([taken(TopicId(1)), taken(TopicId(2))], [2, 2]);
    }

    #[test]
    fn members_that_read_different_topics_get_only_theirs_and_none_could_relieve_another() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let topics: BTreeMap<_, _> = (0..4).map(|id| (TopicId(id), rng.u32(..12))).collect();
            let (mut read, mut owners) = (Vec::<Topics>::new(), BTreeMap::new());
            for _ in 0..6 {
                read.push(topics.keys().copied().filter(|_| rng.bool()).collect());
                owners = assign(&Vec::from_iter(&read), &topics, owners.into_iter());
                let loads = loads(&owners, read.len());
                for key in topics.iter().flat_map(|(id, &count)| (0..count).map(|it| id.log(it))) {
                    let readers = (0..read.len()).filter(|&it| read[it].contains(&key.topic));
                    for reader in readers {
                        assert!(read[owners[&key]].contains(&key.topic), "seed {seed}");
                        assert!(loads[owners[&key]] <= loads[reader] + 1, "seed {seed}");
                    }
                }
            }
        }
    }
}
