//! Which task runs next. It has no thread and no clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) type TaskId = u64;
pub(super) type Work = Arc<dyn Fn() -> Option<Duration> + Send + Sync>;

/// Each priority has its own queue, and the two take turns. So a burst of housekeeping does not
/// delay a sync that somebody waits for, and a stream of syncs does not starve housekeeping.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Priority {
    Urgent,
    Housekeeping,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskState {
    Idle,
    Waiting(Instant),
    Ready,
    /// With the time at which it has been asked to run again.
    Running(Option<Instant>),
}

struct Registration {
    work: Work,
    priority: Priority,
    state: TaskState,
}

#[derive(Default)]
pub(super) struct Schedule {
    tasks: BTreeMap<TaskId, Registration>,
    last_id: TaskId,
    waiting: BTreeSet<(Instant, TaskId)>,
    ready: [VecDeque<TaskId>; 2],
    /// The queue that is looked at first.
    turn: usize,
}

impl Schedule {
    pub fn add(&mut self, priority: Priority, work: Work) -> TaskId {
        self.last_id += 1;
        self.tasks.insert(self.last_id, Registration { work, priority, state: TaskState::Idle });
        self.last_id
    }

    pub fn remove(&mut self, id: TaskId) -> Option<Work> {
        let entry = self.tasks.remove(&id)?;
        match entry.state {
            TaskState::Waiting(due) => _ = self.waiting.remove(&(due, id)),
            TaskState::Ready => self.ready[entry.priority as usize].retain(|&other| other != id),
            TaskState::Idle | TaskState::Running(_) => {}
        }
        Some(entry.work)
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn ready_count(&self) -> usize {
        self.ready.iter().map(VecDeque::len).sum()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.waiting.first().map(|&(due, _)| due)
    }

    /// Has the task run at `due`, unless it is to run earlier.
    pub fn run_at(&mut self, id: TaskId, due: Instant, now: Instant) {
        let Some(entry) = self.tasks.get_mut(&id) else { return };
        let due = match &mut entry.state {
            TaskState::Ready => return,
            TaskState::Running(again) => return *again = Some(again.map_or(due, |it| it.min(due))),
            TaskState::Idle => due,
            TaskState::Waiting(earlier) => {
                self.waiting.remove(&(*earlier, id));
                due.min(*earlier)
            }
        };
        if due <= now {
            entry.state = TaskState::Ready;
            self.ready[entry.priority as usize].push_back(id);
        } else {
            entry.state = TaskState::Waiting(due);
            self.waiting.insert((due, id));
        }
    }

    /// Makes the tasks ready whose time has come.
    pub fn advance(&mut self, now: Instant) {
        while let Some(&(due, id)) = self.waiting.first().filter(|(due, _)| *due <= now) {
            self.run_at(id, due, now);
        }
    }

    /// Takes a ready task. The caller runs it and then calls [`Self::finish`].
    pub fn take(&mut self) -> Option<(TaskId, Work)> {
        let queue = if self.ready[self.turn].is_empty() { 1 - self.turn } else { self.turn };
        let id = self.ready[queue].pop_front()?;
        self.turn = 1 - queue;
        let entry = self.tasks.get_mut(&id)?;
        entry.state = TaskState::Running(None);
        Some((id, entry.work.clone()))
    }

    pub fn finish(&mut self, id: TaskId, now: Instant) {
        let state =
            self.tasks.get_mut(&id).map(|it| std::mem::replace(&mut it.state, TaskState::Idle));
        if let Some(TaskState::Running(Some(due))) = state {
            self.run_at(id, due, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn add(schedule: &mut Schedule, priority: Priority) -> TaskId {
        schedule.add(priority, Arc::new(|| None))
    }

    fn take_all(schedule: &mut Schedule) -> Vec<TaskId> {
        std::iter::from_fn(|| schedule.take().map(|(id, _)| id)).collect()
    }

    #[test]
    fn a_task_runs_once_at_the_earliest_time_asked_for() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        let id = add(&mut schedule, Priority::Urgent);
        [3, 1, 2].into_iter().for_each(|delay| schedule.run_at(id, now + delay * SECOND, now));
        assert_eq!((schedule.ready_count(), schedule.next_due()), (0, Some(now + SECOND)));
        schedule.advance(now + SECOND);
        assert_eq!((take_all(&mut schedule), schedule.next_due()), (vec![id], None));
    }

    #[test]
    fn a_task_that_is_woken_while_it_runs_runs_again_afterwards() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        let id = add(&mut schedule, Priority::Urgent);
        schedule.run_at(id, now, now);
        assert_eq!(take_all(&mut schedule), [id]);
        schedule.run_at(id, now, now);
        assert_eq!(schedule.ready_count(), 0);
        schedule.finish(id, now);
        assert_eq!(take_all(&mut schedule), [id]);
    }

    #[test]
    fn urgent_tasks_and_housekeeping_take_turns() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        for priority in [[Priority::Housekeeping; 3], [Priority::Urgent; 3]].concat() {
            let id = add(&mut schedule, priority);
            schedule.run_at(id, now, now);
        }
        schedule.remove(3);
        assert_eq!(take_all(&mut schedule), [4, 1, 5, 2, 6]);
    }
}
