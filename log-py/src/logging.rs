//! Passes the Rust crates' log records to `logging`.
//!
//! A record may be made under a lock that a Python thread is waiting for, so its thread must not
//! wait for the GIL. Records are queued, and a thread that lives while there are any delivers them.

use std::fmt::Write;
use std::sync::Mutex;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// While Python does not get to run, records past this many are dropped.
const MAX_WAITING: usize = 10_000;

struct Waiting {
    records: Vec<(&'static str, u8, String)>,
    /// The process that has a thread delivering them. A forked child has not.
    delivering: Option<u32>,
    has_ended: bool,
}

static WAITING: Mutex<Waiting> =
    Mutex::new(Waiting { records: Vec::new(), delivering: None, has_ended: false });

/// It gives up rather than hang in a child that was forked while the lock was held.
fn with_waiting<T>(change: impl FnOnce(&mut Waiting) -> T) -> Option<T> {
    let waiting =
        (0..10_000).find_map(|_| WAITING.try_lock().map_err(|_| std::thread::yield_now()).ok());
    Some(change(&mut *waiting?))
}

struct ToPython;

impl<S: Subscriber> Layer<S> for ToPython {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            let name = if field.name() == "message" { String::new() } else { format!(" {field}=") };
            let _ = write!(text, "{name}{value:?}");
        });
        let about = event.metadata();
        let logger = if about.target().starts_with("log_segment") {
            "tidelog.store"
        } else {
            "tidelog.group"
        };
        let level = match *about.level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        let process = Some(std::process::id());
        let needs_thread = with_waiting(|waiting| {
            if waiting.has_ended || waiting.records.len() >= MAX_WAITING {
                return false;
            }
            waiting.records.push((logger, level, text));
            std::mem::replace(&mut waiting.delivering, process) != process
        });
        if needs_thread == Some(true)
            && tidelog::local::spawn_thread("tidelog-logging", || Python::try_attach(deliver))
                .is_err()
        {
            with_waiting(|waiting| waiting.delivering = None);
        }
    }
}

fn deliver(py: Python<'_>) {
    let take = |waiting: &mut Waiting| {
        waiting.delivering.take_if(|_| waiting.records.is_empty());
        std::mem::take(&mut waiting.records)
    };
    while let Some(records) = with_waiting(take).filter(|records| !records.is_empty()) {
        for (logger, level, text) in records {
            let logger =
                py.import("logging").and_then(|it| it.call_method1("getLogger", (logger,)));
            if let Err(error) = logger.and_then(|it| it.call_method1("log", (level, "%s", text))) {
                error.write_unraisable(py, None);
            }
        }
    }
}

/// Not done on import, since the command has its own output.
pub fn start() {
    if !tracing::dispatcher::has_been_set() {
        let ours = Targets::new()
            .with_target("log_segment", Level::INFO)
            .with_target("log_replica", Level::INFO);
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(ours).with(ToPython),
        );
    }
}

/// Delivers what is waiting, and sees to it that no thread enters Python for it again.
#[pyfunction]
pub fn end_logging(py: Python<'_>) {
    let process = Some(std::process::id());
    let is_delivering = |waiting: &mut Waiting| {
        waiting.has_ended = true;
        waiting.delivering == process
    };
    py.detach(|| {
        while with_waiting(is_delivering) == Some(true) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
}
