//! Hands the product's `tracing` events to one C function. Nothing is ever printed.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Once, PoisonError, RwLock};

use tidelog::Result;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::pointer::Context;
use crate::status::{c_text, guard, invalid, tidelog_status};

/// How much a message matters.
pub type tidelog_level = u32;

/// Something failed.
pub const TIDELOG_LEVEL_ERROR: tidelog_level = 1;
/// Something is wrong, and is being worked around.
pub const TIDELOG_LEVEL_WARN: tidelog_level = 2;
/// A change of state, such as a new leader.
pub const TIDELOG_LEVEL_INFO: tidelog_level = 3;
/// Details.
pub const TIDELOG_LEVEL_DEBUG: tidelog_level = 4;

/// Takes one message, which lives until it returns. It runs on any thread, on several at once, and
/// perhaps under the library's locks: so calls into tidelog from it are refused, and frees leak.
pub type tidelog_logger = Option<
    unsafe extern "C" fn(context: *mut c_void, level: tidelog_level, message: *const c_char),
>;

static LOGGER: RwLock<Option<(tidelog_logger, Context)>> = RwLock::new(None);
static MAX_LEVEL: AtomicU32 = AtomicU32::new(0);
/// How many threads are in the logger. It spares other calls the look at a thread-local.
static CALLERS: AtomicU32 = AtomicU32::new(0);
thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

#[inline]
pub(crate) fn check_outside() -> Result<()> {
    if CALLERS.load(Ordering::Relaxed) > 0 { check_this_thread() } else { Ok(()) }
}

/// Inlined, the thread-local's address would be looked up whether or not it is needed.
#[cold]
#[inline(never)]
fn check_this_thread() -> Result<()> {
    if IS_INSIDE.get() { Err(invalid("a logger cannot call into tidelog")) } else { Ok(()) }
}

/// Sends the report of a panic to the logger, where it would go to the host's stderr.
pub(crate) fn silence_panics() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}"))));
}

fn level_of(metadata: &Metadata<'_>) -> tidelog_level {
    match *metadata.level() {
        Level::ERROR => TIDELOG_LEVEL_ERROR,
        Level::WARN => TIDELOG_LEVEL_WARN,
        Level::INFO => TIDELOG_LEVEL_INFO,
        Level::DEBUG => TIDELOG_LEVEL_DEBUG,
        _ => tidelog_level::MAX,
    }
}

/// Dependencies report their routine at levels that would alarm an operator.
fn is_ours(metadata: &Metadata<'_>) -> bool {
    metadata.is_event() && ["log_", "tidelog"].iter().any(|it| metadata.target().starts_with(it))
}

struct Forward;

impl Subscriber for Forward {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_ours(metadata) { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        level_of(metadata) <= MAX_LEVEL.load(Ordering::Relaxed) && is_ours(metadata)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        if IS_INSIDE.replace(true) {
            return;
        }
        CALLERS.fetch_add(1, Ordering::Relaxed);
        if let Some((Some(log), context)) = &*LOGGER.read().unwrap_or_else(PoisonError::into_inner)
        {
            // SAFETY: the caller gave this function for this context, and the lock keeps it current.
            unsafe { log(context.get(), level_of(event.metadata()), c_text(&line).as_ptr()) };
        }
        CALLERS.fetch_sub(1, Ordering::Relaxed);
        IS_INSIDE.set(false);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

/// Sends the process's messages up to `max_level` to `logger`, or with NULL nowhere, which is the
/// default. Any thread may call it. Once it returns, the former logger is no longer called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_set_logger(
    max_level: tidelog_level,
    logger: tidelog_logger,
    context: *mut c_void,
) -> tidelog_status {
    static ONCE: Once = Once::new();
    guard(|| {
        if logger.is_some() && !(TIDELOG_LEVEL_ERROR..=TIDELOG_LEVEL_DEBUG).contains(&max_level) {
            return Err(invalid(format!("there is no level {max_level}: use a TIDELOG_LEVEL_*")));
        }
        // This library has its own copy of `tracing`, so nobody else can have set one.
        ONCE.call_once(|| tracing::subscriber::set_global_default(Forward).unwrap_or(()));
        let mut current = LOGGER.write().unwrap_or_else(PoisonError::into_inner);
        *current = Some((logger, Context::new(context)));
        MAX_LEVEL.store(logger.map_or(0, |_| max_level), Ordering::Relaxed);
        Ok(())
    })
}
