//! A member of a cluster, in the caller's process.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use tidelog::cluster::blocking::Node;
use tidelog::local::ForkGuard;

use crate::buffer::tidelog_buffer;
use crate::config::tidelog_config;
use crate::log::tidelog_log;
use crate::logger::silence_panics;
use crate::pointer::{bytes, cleared, given, put, sized};
use crate::state_machine::{Gate, Machine, tidelog_state_machine};
use crate::status::{c_text, guard, guard_some, tidelog_status};

enum Member {
    Applying(Node<Machine>),
    Serving(Node),
}

/// A replica that runs on threads of its own. Free it with tidelog_node_free.
pub struct tidelog_node {
    log: tidelog_log,
    member: Member,
    address: CString,
    kafka_address: CString,
    gate: Arc<Gate>,
    process: ForkGuard,
}

macro_rules! member {
    ($member:expr, $node:ident => $both:expr) => {
        match $member {
            Member::Applying($node) => $both,
            Member::Serving($node) => $both,
        }
    };
}

fn running(node: Option<&tidelog_node>) -> tidelog::Result<&Member> {
    let node = given(node, "node")?;
    node.process.check().map(|()| &node.member)
}

/// Starts a node, and returns once it listens. It forms or finds its cluster in the background, and
/// calls wait for that. `machine` is copied, and its state must be the initial one. With NULL the
/// node only keeps and serves the log.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_node_start(
    config: Option<&tidelog_config>,
    machine: *const tidelog_state_machine,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_node>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        silence_panics();
        let (out, config, gate) = (out?, given(config, "config")?.0.clone(), Arc::default());
        #[cfg(feature = "kafka")]
        let config = tidelog::kafka::enable(config);
        #[cfg(feature = "bucket")]
        let config = tidelog::bucket::enable(config);
        let member = if machine.is_null() {
            Member::Serving(Node::serve(config)?)
        } else {
            // SAFETY: the header asks for a struct of `size` bytes.
            let machine = Machine::new(unsafe { sized(machine, "machine") }?, Arc::clone(&gate))?;
            Member::Applying(Node::start(config, machine)?)
        };
        let (client, address) = member!(&member, node => (node.client(), node.address()));
        let log = tidelog_log::new(client.into(), true);
        let (address, process) = (c_text(&address.to_string()), ForkGuard::new());
        let kafka_address = member!(&member, node => node.kafka_address());
        let kafka_address = c_text(&kafka_address.map(|it| it.to_string()).unwrap_or_default());
        *out = Some(Box::new(tidelog_node { log, member, address, kafka_address, gate, process }));
        Ok(())
    })
}

/// A client of the cluster that reads from this node. It is the node's, and lives until
/// tidelog_node_free. NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_log(node: Option<&tidelog_node>) -> Option<&tidelog_log> {
    node.map(|node| &node.log)
}

/// Where it listens, as "HOST:PORT". The string lives until tidelog_node_free. "" for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_address(node: Option<&tidelog_node>) -> *const c_char {
    node.map_or(c"", |node| &node.address).as_ptr()
}

/// Where it serves Kafka's clients, as tidelog_node_address gives it. "" without the setting "kafka".
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_kafka_address(node: Option<&tidelog_node>) -> *const c_char {
    node.map_or(c"", |node| &node.kafka_address).as_ptr()
}

/// Appends an entry through whichever node leads, and waits until it is applied here. `output`, if
/// not NULL, is then replaced by what `apply` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_node_propose(
    node: Option<&tidelog_node>,
    value: *const c_void,
    length: usize,
    output: Option<&mut tidelog_buffer>,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for `length` bytes.
        let value = unsafe { bytes(value, length, "value") }?;
        let bytes = match running(node)? {
            Member::Applying(node) => node.propose(value)?,
            Member::Serving(node) => node.propose(value).map(|()| Vec::new())?,
        };
        if let Some(output) = output {
            *output = tidelog_buffer { bytes, failure: None };
        }
        Ok(())
    })
}

/// The offset after the last entry applied here, or the failure that stopped the applying.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_applied(
    node: Option<&tidelog_node>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| member!(running(node)?, node => node.applied()).map(|at| put(offset, at)))
}

/// Waits until all that was committed before this call is applied here. A look at the state
/// afterwards is a linearizable read.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_catch_up(node: Option<&tidelog_node>) -> tidelog_status {
    guard(|| member!(running(node)?, node => node.catch_up()))
}

/// Calls `look` once, on this thread, while none of the state machine's functions runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_node_inspect(
    node: Option<&tidelog_node>,
    look: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
) -> tidelog_status {
    guard(|| {
        let (gate, look) = (&given(node, "node")?.gate, given(look, "look")?);
        // SAFETY: the caller gave this function for this context.
        member!(running(node)?, node => node.inspect(|_| gate.inside(|| unsafe { look(context) })))
    })
}

/// Saves the state now, and gives the offset that it was saved at. The node also does so by itself.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_checkpoint(
    node: Option<&tidelog_node>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| member!(running(node)?, node => node.checkpoint()).map(|at| put(offset, at)))
}

/// The id of the leader and its epoch, or TIDELOG_NONE while this node knows of none. A leader can
/// be replaced before it knows: to shut out a former one's writes, use a conditional append.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_leader(
    node: Option<&tidelog_node>,
    id: Option<&mut MaybeUninit<u64>>,
    epoch: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard_some(|| {
        let now = member!(running(node)?, node => node.leadership());
        put(epoch, now.epoch);
        Ok(now.leader.map(|leader| put(id, leader.0)))
    })
}

/// Hands leadership over if this node has it, then stops and lets go of its port and directory.
/// The handle stays valid; calls on it, waiting ones too, fail. If the node had stopped by itself,
/// this gives the cause.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_node_shutdown(node: Option<&tidelog_node>) -> tidelog_status {
    guard(|| {
        given(node, "node")?.gate.check_outside()?;
        member!(running(node)?, node => node.shutdown())
    })
}

/// Shuts the node down, waits for its callbacks, and frees the handle. No other thread of yours may
/// be in a call on it, and it must not be called from one of the node's callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_node_free(node: *mut tidelog_node) {
    guard(|| {
        // SAFETY: it is null or a live handle. It is only shared, as callbacks may still use it.
        let Some(shared) = (unsafe { node.as_ref() }) else { return Ok(()) };
        if !shared.process.is_forked() {
            shared.gate.check_outside()?;
            if let Err(error) = member!(&shared.member, node => node.shutdown()) {
                tracing::error!("stopping a node: {error}");
            }
            shared.gate.shut();
            shared.log.completions.finish();
        }
        // SAFETY: it came from a box, and now nobody else uses it.
        drop(unsafe { Box::from_raw(node) });
        Ok(())
    });
}
