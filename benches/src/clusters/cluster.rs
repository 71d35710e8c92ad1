//! Three processes of any of the systems, and what the workloads ask of each system's client.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tidelog_testkit::usage::{cpu_ticks, status_field};
use tidelog_testkit::{PATIENCE, Process, Signal, free_address};
use tokio::time::{sleep, timeout};

use crate::Run;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Where one node listens.
pub struct Ports {
    pub clients: String,
    pub peers: String,
}

pub trait System: Sized + 'static {
    const NAME: &str;

    /// The command that runs node number `node` of these.
    fn command(dir: &Path, node: usize, all: &[Ports]) -> Command;
    /// A client that first talks to node number `node`.
    async fn connect(node: usize, all: &[Ports]) -> Result<Self>;
    /// The number of the node that leads, once all three take part.
    async fn leader(&self) -> Result<usize>;
    async fn append(&self, index: u64, value: &'static [u8]) -> Result<()>;
    async fn replay(&self, visit: &mut dyn FnMut(&[u8])) -> Result<()>;

    /// Tries afresh every 25 ms, so that a request lost with the old leader does not count against
    /// the system. An earlier attempt may still be the one that succeeds.
    async fn append_through_failover(&self, index: u64, value: &'static [u8]) {
        let attempt = async |number| {
            sleep(Duration::from_millis(25) * number).await;
            self.append(index, value).await
        };
        let attempts = (0..2000).map(|number| Box::pin(attempt(number)));
        futures_util::future::select_ok(attempts).await.map(drop).unwrap();
    }
}

type Launch = Box<dyn Fn(&Path, usize, &[Ports]) -> Command>;

pub struct Nodes {
    processes: [Option<Process>; 3],
    pub ports: [Ports; 3],
    command: Launch,
    environment: Vec<(String, String)>,
    root: TempDir,
}

impl Nodes {
    pub fn start(
        run: &Run,
        command: impl Fn(&Path, usize, &[Ports]) -> Command + 'static,
        environment: Vec<(String, String)>,
    ) -> Self {
        let ports = [(); 3].map(|()| Ports { clients: free_address(), peers: free_address() });
        let (processes, command, root) = ([None, None, None], Box::new(command), run.scratch());
        let mut nodes = Self { processes, ports, command, environment, root };
        (0..3).for_each(|node| nodes.spawn(node));
        nodes
    }

    pub fn spawn(&mut self, node: usize) {
        self.kill(node);
        let mut command = (self.command)(&self.dir(node), node, &self.ports);
        command.envs(self.environment.clone()).stdout(Stdio::null()).stderr(Stdio::null());
        self.processes[node] = Some(Process::spawn(&mut command));
    }

    pub fn dir(&self, node: usize) -> PathBuf {
        self.root.path().join(node.to_string())
    }

    pub fn process_id(&self, node: usize) -> u32 {
        self.processes[node].as_ref().unwrap().0.id()
    }

    pub fn signal(&mut self, node: usize, signal: Signal) {
        self.processes[node].as_mut().unwrap().signal(signal);
    }

    pub fn kill(&mut self, node: usize) {
        self.processes[node] = None;
    }

    /// Kills a node and removes its files.
    pub fn wipe(&mut self, node: usize) {
        self.kill(node);
        std::fs::remove_dir_all(self.dir(node)).unwrap();
    }

    /// The processor time that all three have used.
    pub fn cpu_micros(&self) -> f64 {
        (0..3).map(|node| cpu_ticks(self.process_id(node)) * 1e4).sum()
    }

    pub fn resident_mib(&self) -> f64 {
        (0..3).map(|node| status_field(self.process_id(node), "VmRSS:").unwrap() / 1024.0).sum()
    }
}

/// Nodes of one system, which its client can reach.
pub struct Cluster<S>(Nodes, PhantomData<S>);

impl<S> Deref for Cluster<S> {
    type Target = Nodes;

    fn deref(&self) -> &Nodes {
        &self.0
    }
}

impl<S> DerefMut for Cluster<S> {
    fn deref_mut(&mut self) -> &mut Nodes {
        &mut self.0
    }
}

/// Repeats `attempt` while a cluster is starting.
async fn patiently<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> T {
    let start = Instant::now();
    loop {
        match timeout(Duration::from_secs(2), attempt()).await.unwrap_or_else(|it| Err(it.into())) {
            Ok(outcome) => return outcome,
            Err(error) => assert!(start.elapsed() < PATIENCE, "no cluster has formed: {error}"),
        }
        sleep(Duration::from_millis(50)).await;
    }
}

impl<S: System> Cluster<S> {
    pub fn start(run: &Run, flags: &'static [&'static str]) -> Self {
        Self::start_with(run, flags, Vec::new())
    }

    pub fn start_with(
        run: &Run,
        flags: &'static [&'static str],
        environment: Vec<(String, String)>,
    ) -> Self {
        let command = move |dir: &Path, node, all: &[Ports]| {
            let mut command = S::command(dir, node, all);
            command.args(flags);
            command
        };
        Self(Nodes::start(run, command, environment), PhantomData)
    }

    pub async fn connect(&self, node: usize) -> S {
        patiently(async || S::connect(node, &self.ports).await).await
    }

    pub async fn leader(&self) -> usize {
        let client = self.connect(0).await;
        patiently(async || client.leader().await).await
    }
}
