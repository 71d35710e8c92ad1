//! Applies committed entries to the application's state, on a thread of its own.
//!
//! No entry is skipped. At damage applying waits for the repair; at a failure it stops for good.

use std::cell::Cell;
use std::io::{BufReader, BufWriter, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use log_core::Offset;
use log_segment::{Error, ErrorKind, Log, Reader, Result};
use parking_lot::{Mutex, MutexGuard};

use super::outputs::Outputs;
use super::{Partition, with_way_out};
use crate::{ApplyError, Snapshot, StateMachine};

/// Entries applied before the state is let go for others to look at.
const RUN_ENTRIES: u64 = 1024;
/// How often a waiting applier looks whether it should stop.
const PAUSE: Duration = Duration::from_millis(50);

thread_local! {
    /// The address of the applier whose state this thread holds.
    static HOLDING: Cell<usize> = const { Cell::new(0) };
}

struct State<S> {
    machine: S,
    /// The offset after the last entry in the state.
    applied: Offset,
    /// How often the log had started over when the state was last looked at.
    resets: u64,
    /// Why the state can no longer be trusted.
    failure: Option<Error>,
}

pub(in crate::node) struct Applier<S: StateMachine> {
    partition: Arc<Partition>,
    state: Mutex<State<S>>,
    pub outputs: Outputs<S::Output>,
    /// Held while a checkpoint is written.
    saving: Mutex<()>,
    pub stopping: Arc<AtomicBool>,
}

/// What has been applied since the last checkpoint began, and that checkpoint's thread.
#[derive(Default)]
struct Unsaved {
    entries: u64,
    bytes: u64,
    writer: Option<JoinHandle<()>>,
}

/// Runs the application's code, and turns its error or panic into one that says what it was doing.
fn guarded<T>(
    doing: impl FnOnce() -> String,
    call: impl FnOnce() -> Result<T, ApplyError>,
) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(output)) => return Ok(output),
        Ok(Err(cause)) => crate::net::printable(&cause.to_string()),
        Err(_) => "it panicked".into(),
    };
    Err(Error::new(ErrorKind::Io, format!("the state machine failed to {}: {cause}", doing())))
}

impl<S: StateMachine> Applier<S> {
    pub fn new(partition: Arc<Partition>, machine: S) -> Self {
        let state = Mutex::new(State { machine, applied: Offset(0), resets: 0, failure: None });
        Self {
            partition,
            state,
            outputs: Outputs::new(),
            saving: Mutex::new(()),
            stopping: Arc::default(),
        }
    }

    /// Refuses a call that would wait for the very thread that makes it.
    pub fn check_not_reentered(&self) -> Result<()> {
        if HOLDING.get() == std::ptr::from_ref(self).addr() {
            let message = "a state machine cannot wait for its own node from inside a callback";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(())
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State<S>) -> Result<T>) -> Result<T> {
        struct Restore(usize);
        impl Drop for Restore {
            fn drop(&mut self) {
                HOLDING.set(self.0);
            }
        }
        self.check_not_reentered()?;
        let mut state = self.state.lock();
        let resets = self.partition.resets.load(Ordering::SeqCst);
        if std::mem::replace(&mut state.resets, resets) != resets && state.applied > Offset(0) {
            let message = "this node was out of the cluster while deletions were compacted away, \
                           so its state may hold deleted keys: restart this node";
            state.failure = Some(Error::new(ErrorKind::Gone, message));
        }
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let _restore = Restore(HOLDING.replace(std::ptr::from_ref(self).addr()));
        let result = work(&mut state);
        MutexGuard::unlock_fair(state);
        result
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&S) -> T) -> Result<T> {
        self.with_state(|state| Ok(look(&state.machine)))
    }

    /// The applier's thread.
    pub fn run(self: &Arc<Self>) {
        let (mut unsaved, mut complaint) = (Unsaved::default(), String::new());
        while !self.stopping.load(Ordering::Relaxed) {
            // An old backup is emptied before it is admitted, and no state may be built on it.
            let Ok(log) = self.partition.served_log() else {
                thread::sleep(PAUSE / 5);
                continue;
            };
            let Err(error) = self.follow(&log, &mut unsaved) else { continue };
            let failure = self.state.lock().failure.clone();
            if let Some(failure) = failure {
                tracing::error!("applying has stopped: {failure}");
                self.partition.applied.send_modify(|applied| *applied = Err(failure));
                break;
            }
            if complaint != error.to_string() && !self.stopping.load(Ordering::Relaxed) {
                complaint = error.to_string();
                tracing::warn!("applying waits: {complaint}");
            }
            thread::sleep(PAUSE);
        }
        if let Some(writer) = unsaved.writer {
            let _ = writer.join();
        }
    }

    /// Goes on from the state or the newest checkpoint, whichever is later, until something
    /// disturbs the reading.
    fn follow(self: &Arc<Self>, log: &Log, unsaved: &mut Unsaved) -> Result<()> {
        let installs = self.partition.installs.load(Ordering::SeqCst);
        let from = self.with_state(|state| self.restore(log, state))?;
        self.publish(from);
        let mut reader = log.read(from..)?;
        while !self.stopping.load(Ordering::Relaxed)
            && self.partition.installs.load(Ordering::SeqCst) == installs
        {
            if reader.wait(PAUSE)? {
                self.apply_run(&mut reader, unsaved)?;
                self.save_if_due(unsaved);
            }
        }
        Ok(())
    }

    fn restore(&self, log: &Log, state: &mut State<S>) -> Result<Offset> {
        // Read first: a checkpoint that explains this start is then sure to be seen.
        let first_offset = log.first_offset();
        let fail = |state: &mut State<S>, error: Error| Err(state.failure.insert(error).clone());
        match log.latest_checkpoint() {
            Ok(Some(saved)) if saved.offset() > state.applied => {
                let doing = || format!("restore its state at offset {}", saved.offset());
                match guarded(doing, || state.machine.restore(&mut BufReader::new(saved.reader())))
                {
                    Ok(()) => state.applied = saved.offset(),
                    Err(error) => return fail(state, error),
                }
            }
            Err(error) if state.applied < first_offset => {
                // The protocol fetches another member's checkpoint in place of a damaged one.
                let has_peers = self.partition.with_record(|it| it.members.len()) > Some(1);
                return match error.kind() == ErrorKind::Damaged && has_peers {
                    true => Err(error),
                    false => fail(state, with_way_out(error)),
                };
            }
            _ => {}
        }
        if state.applied < first_offset {
            let gone = Error::gone(state.applied, first_offset);
            return fail(
                state,
                Error::new(ErrorKind::Gone, format!("{gone}, and has no checkpoint there")),
            );
        }
        Ok(state.applied)
    }

    fn apply_run(&self, reader: &mut Reader, unsaved: &mut Unsaved) -> Result<()> {
        let (mut outputs, mut applied) = (Vec::new(), Offset(0));
        let ran = self.with_state(|state| {
            for _ in 0..RUN_ENTRIES {
                let Some(entry) = reader.next().transpose()? else {
                    // Compaction may have left no entry just below the mark.
                    state.applied = state.applied.max(reader.next_offset());
                    applied = state.applied;
                    break;
                };
                let doing = || format!("apply the entry at offset {}", entry.offset());
                let output = guarded(doing, || state.machine.apply(&entry));
                let output = output.inspect_err(|error| state.failure = Some(error.clone()))?;
                outputs.push((entry.offset(), output));
                state.applied = entry.offset() + 1;
                applied = state.applied;
                unsaved.entries += 1;
                unsaved.bytes += entry.value().map_or(0, <[u8]>::len) as u64;
            }
            Ok(())
        });
        self.outputs.offer(&mut outputs);
        self.publish(applied);
        ran
    }

    fn publish(&self, offset: Offset) {
        self.partition.applied.send_if_modified(|applied| match applied {
            Ok(applied) if *applied < offset => {
                *applied = offset;
                true
            }
            _ => false,
        });
    }

    fn save_if_due(self: &Arc<Self>, unsaved: &mut Unsaved) {
        let config = &self.partition.config;
        let due = unsaved.entries >= config.checkpoint_entries
            || unsaved.bytes >= config.checkpoint_bytes;
        if due && unsaved.writer.as_ref().is_none_or(JoinHandle::is_finished) {
            let this = self.clone();
            let writer = log_segment::spawn_thread("tidelog-save", move || {
                if let Err(error) = this.checkpoint() {
                    tracing::error!("cannot write a checkpoint, and will try again: {error}");
                }
            });
            *unsaved = Unsaved { writer: writer.ok(), ..Unsaved::default() };
        }
    }

    /// Saves the state as it is now, and returns its offset. Blocks.
    pub fn checkpoint(&self) -> Result<Offset> {
        let log = self.partition.log()?;
        let _one_at_a_time = self.saving.lock();
        let saved =
            log.latest_checkpoint().ok().flatten().map_or(Offset(0), |saved| saved.offset());
        let (offset, snapshot) = self.with_state(|state| {
            let snapshot =
                (state.applied > saved).then(|| guarded(|| "save".into(), || state.machine.save()));
            Ok((state.applied, snapshot.transpose()?))
        })?;
        let Some(Snapshot(write)) = snapshot else { return Ok(saved) };
        let mut out = BufWriter::with_capacity(256 << 10, log.checkpoint(offset)?);
        guarded(|| "write its snapshot".into(), || Ok(write(&mut out)?))?;
        out.flush()?;
        out.into_parts().0.commit()?;
        Ok(offset)
    }
}
