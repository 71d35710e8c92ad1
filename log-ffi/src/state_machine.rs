//! Three C functions as a `StateMachine`. None is called once its node has been freed.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::Read;
use std::sync::{Arc, Mutex, PoisonError};

use tidelog::cluster::{ApplyError, Snapshot, StateMachine};
use tidelog::{Entry, Result};

use crate::buffer::tidelog_buffer;
use crate::entry::{Held, tidelog_entry};
use crate::pointer::{Context, given};
use crate::status::invalid;

/// State that every replica builds by applying the same entries in the same order. Zero it, then
/// set every field.
///
/// The functions run one at a time, on threads of the node's, from tidelog_node_start until
/// tidelog_node_free returns. What they are given lives until they return. Each returns 0, or
/// else fails, with any text in its buffer as the reason. A failed `apply` or `restore` stops this
/// replica's applying, skips no entry, and is reported by tidelog_node_applied. They may use
/// tidelog_node_log; a call that would wait for them is TIDELOG_INVALID_INPUT.
#[repr(C)]
pub struct tidelog_state_machine {
    /// sizeof(tidelog_state_machine), which lets later versions add fields.
    pub size: usize,
    /// Yours, and passed to each function.
    pub context: *mut c_void,
    /// Applies one committed entry, in order of offset. What it puts in `output` is what
    /// tidelog_node_propose gives. The result must depend only on the state and the entry. A
    /// command that you turn down is an output, not a failure.
    pub apply: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            entry: *const tidelog_entry,
            output: *mut tidelog_buffer,
        ) -> c_int,
    >,
    /// Puts the whole state in `state`.
    pub save:
        Option<unsafe extern "C" fn(context: *mut c_void, state: *mut tidelog_buffer) -> c_int>,
    /// Replaces the whole state with one that was saved, here or on another replica.
    pub restore: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            state: *const c_void,
            length: usize,
            reason: *mut tidelog_buffer,
        ) -> c_int,
    >,
}

/// Held during each callback. A node gives up on a slow callback when it stops, but C frees the
/// context next, so freeing must wait.
#[derive(Default)]
pub(crate) struct Gate {
    is_shut: Mutex<bool>,
}

thread_local!(static INSIDE: Cell<*const Gate> = const { Cell::new(std::ptr::null()) });

impl Gate {
    pub fn shut(&self) {
        *self.is_shut.lock().unwrap_or_else(PoisonError::into_inner) = true;
    }

    pub fn check_outside(&self) -> Result<()> {
        match std::ptr::eq(INSIDE.get(), self) {
            true => Err(invalid("a node cannot be stopped or freed from its own callback")),
            false => Ok(()),
        }
    }

    pub fn inside<T>(&self, callback: impl FnOnce() -> T) -> T {
        let outer = INSIDE.replace(self);
        let result = callback();
        INSIDE.set(outer);
        result
    }
}

pub(crate) struct Machine {
    context: Context,
    apply: unsafe extern "C" fn(*mut c_void, *const tidelog_entry, *mut tidelog_buffer) -> c_int,
    save: unsafe extern "C" fn(*mut c_void, *mut tidelog_buffer) -> c_int,
    restore: unsafe extern "C" fn(*mut c_void, *const c_void, usize, *mut tidelog_buffer) -> c_int,
    gate: Arc<Gate>,
}

impl Machine {
    pub fn new(machine: &tidelog_state_machine, gate: Arc<Gate>) -> Result<Self> {
        Ok(Self {
            context: Context::new(machine.context),
            apply: given(machine.apply, "apply")?,
            save: given(machine.save, "save")?,
            restore: given(machine.restore, "restore")?,
            gate,
        })
    }

    fn call(
        &self,
        callback: impl FnOnce(*mut c_void, &mut tidelog_buffer) -> c_int,
    ) -> Result<Vec<u8>, ApplyError> {
        let is_shut = self.gate.is_shut.lock().unwrap_or_else(PoisonError::into_inner);
        if *is_shut {
            return Err("its node has been freed".into());
        }
        let mut buffer = tidelog_buffer::default();
        match (self.gate.inside(|| callback(self.context.get(), &mut buffer)), buffer.failure) {
            (_, Some(failure)) => Err(failure.into()),
            (0, None) => Ok(buffer.bytes),
            (code, None) if buffer.bytes.is_empty() => Err(format!("it returned {code}").into()),
            (_, None) => {
                let reason = &buffer.bytes[..buffer.bytes.len().min(1024)];
                Err(String::from_utf8_lossy(reason).into())
            }
        }
    }
}

impl StateMachine for Machine {
    type Output = Vec<u8>;

    fn apply(&mut self, entry: &Entry) -> Result<Vec<u8>, ApplyError> {
        let mut held = Held::empty();
        // SAFETY: the caller gave this function for this context, and the rest outlives the call.
        self.call(|context, out| unsafe { (self.apply)(context, held.show(entry), out) })
    }

    fn save(&self) -> Result<Snapshot, ApplyError> {
        // SAFETY: as in `apply`.
        self.call(|context, out| unsafe { (self.save)(context, out) }).map(Snapshot::from)
    }

    fn restore(&mut self, saved: &mut dyn Read) -> Result<(), ApplyError> {
        let mut state = Vec::new();
        saved.read_to_end(&mut state)?;
        let (data, length) = (state.as_ptr().cast(), state.len());
        // SAFETY: as in `apply`.
        self.call(|context, out| unsafe { (self.restore)(context, data, length, out) }).map(drop)
    }
}
