//! A replica in this process, with or without a state machine written in Python.

use std::cell::Cell;
use std::io::Read;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tidelog::cluster::{
    ApplyError, Config, Leadership, Snapshot, StateMachine, Stateless, blocking,
};
use tidelog::{Error, ErrorKind, Record};

use crate::batch::bytes_of;
use crate::entry::Entry;
use crate::errors::{raise, unblocked};
use crate::handle::{Handle, done};
use crate::pending::Pending;

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

pub fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}

struct Machine(Py<PyAny>);

impl Machine {
    fn call<T>(
        &self,
        call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T, ApplyError> {
        IS_IN_CALLBACK.set(true);
        let outcome = Python::try_attach(|py| {
            call(self.0.bind(py)).map_err(|error| {
                let traceback = error.traceback(py).and_then(|it| it.format().ok());
                format!("{error}\n{}", traceback.unwrap_or_default())
            })
        });
        IS_IN_CALLBACK.set(false);
        Ok(outcome.ok_or("the interpreter has ended")??)
    }
}

impl StateMachine for Machine {
    type Output = Py<PyAny>;

    fn apply(&mut self, entry: &tidelog::Entry) -> Result<Py<PyAny>, ApplyError> {
        self.call(|machine| {
            Ok(machine.call_method1("apply", (Entry::from(entry.clone()),))?.unbind())
        })
    }

    fn save(&self) -> Result<Snapshot, ApplyError> {
        self.call(|machine| {
            Ok(bytes_of("what save() returns", &machine.call_method0("save")?)?
                .as_bytes()
                .to_vec()
                .into())
        })
    }

    fn restore(&mut self, saved: &mut dyn Read) -> Result<(), ApplyError> {
        let mut state = Vec::new();
        saved.read_to_end(&mut state)?;
        self.call(|machine| {
            machine.call_method1("restore", (PyBytes::new(machine.py(), &state),)).map(drop)
        })
    }
}

enum Running {
    Plain(tidelog::cluster::Node<Stateless>),
    Applying(tidelog::cluster::Node<Machine>),
}

#[pyclass(module = "tidelog._native", frozen)]
pub struct Node(Running);

macro_rules! either {
    ($node:expr, |$name:ident| $call:expr) => {
        match &$node.0 {
            Running::Plain($name) => $call,
            Running::Applying($name) => $call,
        }
    };
}

#[pyfunction]
pub fn start_node(
    py: Python<'_>,
    dir: PathBuf,
    defaults: Vec<(String, String)>,
    file: Option<PathBuf>,
    settings: Vec<(String, String)>,
    machine: Option<Py<PyAny>>,
) -> PyResult<Pending> {
    crate::logging::start();
    let config = unblocked(py, || {
        let mut config = tidelog::bucket::enable(tidelog::kafka::enable(Config::new(dir)));
        defaults.iter().try_for_each(|(name, value)| config.set(name, value))?;
        file.map_or(Ok(()), |file| config.load(file))?;
        settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
        Ok(config)
    })?;
    Ok(Pending::new(async move {
        Ok(Node(match machine {
            Some(machine) => {
                Running::Applying(tidelog::cluster::Node::start(config, Machine(machine)).await?)
            }
            None => Running::Plain(tidelog::cluster::Node::serve(config).await?),
        }))
    }))
}

fn parts(it: Leadership) -> (Option<u64>, u64, bool) {
    (it.leader.map(|id| id.0), it.epoch.0, it.is_leader)
}

#[pymethods]
impl Node {
    #[getter]
    fn id(&self) -> u64 {
        either!(self, |node| node.id().0)
    }

    #[getter]
    fn address(&self) -> String {
        either!(self, |node| node.address().to_string())
    }

    #[getter]
    fn kafka_address(&self) -> Option<String> {
        either!(self, |node| node.kafka_address().map(|address| address.to_string()))
    }

    fn client(&self) -> Handle {
        Handle(blocking::Client::from(either!(self, |node| node.client().clone())).into(), None)
    }

    fn propose(
        &self,
        py: Python<'_>,
        value: &Bound<'_, PyAny>,
        key: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Pending> {
        let Running::Applying(node) = &self.0 else {
            return Err(raise(
                py,
                Error::new(
                    ErrorKind::InvalidInput,
                    "this node has no state machine: append to its log instead",
                ),
            ));
        };
        let (node, value) = (node.clone(), bytes_of("a value", value)?.as_bytes().to_vec());
        let key =
            key.map(|key| bytes_of("a key", key).map(|it| it.as_bytes().to_vec())).transpose()?;
        Ok(Pending::new(async move {
            node.propose(key.as_deref().into_iter().fold(Record::new(&value), Record::key)).await
        }))
    }

    fn applied(&self, py: Python<'_>) -> PyResult<u64> {
        either!(self, |node| node.applied()).map(u64::from).map_err(|error| raise(py, error))
    }

    fn wait_applied(&self, offset: u64) -> Pending {
        done(either!(self, |node| node.wait_applied(offset)))
    }

    fn catch_up(&self) -> Pending {
        done(either!(self, |node| node.catch_up()))
    }

    fn checkpoint(&self) -> Pending {
        let call = either!(self, |node| node.checkpoint());
        Pending::new(async { call.await.map(u64::from) })
    }

    fn leadership(&self) -> (Option<u64>, u64, bool) {
        parts(either!(self, |node| node.leadership()))
    }

    fn leadership_changed(&self, known: (Option<u64>, u64, bool)) -> Pending {
        let now = either!(self, |node| node.leadership());
        if parts(now) != known {
            return Pending::new(async move { Ok(parts(now)) });
        }
        let call = either!(self, |node| node.leadership_changed(now));
        Pending::new(async { call.await.map(parts) })
    }

    fn shutdown(&self) -> Pending {
        done(either!(self, |node| node.shutdown()))
    }

    fn stopped(&self) -> Pending {
        done(either!(self, |node| node.stopped()))
    }
}
