//! A child process that does not outlive its owner.

use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};

/// A child process. Dropping it kills it.
#[derive(Debug)]
pub struct Process(pub Child);

impl Process {
    /// Starts the command.
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}")))
    }

    /// Sends a signal, unless the process has ended and its id may be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.ended().is_none() {
            kill_process(Pid::from_child(&self.0), signal).unwrap();
        }
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    /// Waits for it to end.
    pub fn wait(&mut self) -> ExitStatus {
        crate::wait_for("the process ends", || self.ended())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
