//! A cluster of `tidelog serve` processes.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Process, Proxy, free_address};

#[derive(Debug)]
struct Member {
    listen: String,
    kafka: String,
    proxy: Option<Proxy>,
    process: Option<Process>,
}

impl Member {
    fn new(proxied: bool) -> Self {
        let listen = free_address();
        Self {
            proxy: proxied.then(|| Proxy::start(&listen)),
            listen,
            kafka: free_address(),
            process: None,
        }
    }
}

/// Nodes with ids from 1, each with a directory and a file for its messages. If it is dropped in
/// a panic, it prints the end of those files.
#[derive(Debug)]
pub struct Cluster {
    /// Whether the nodes that start from now on have a port for Kafka's clients. It has no proxy.
    pub serves_kafka: bool,
    /// More variables for those nodes.
    pub environment: Vec<(String, String)>,
    members: BTreeMap<u64, Member>,
    proxied: bool,
    program: PathBuf,
    flags: Vec<String>,
    root: TempDir,
}

impl Cluster {
    /// Lays out a cluster and starts nothing. With `proxied`, every node is reached through a
    /// proxy.
    pub fn new(program: impl AsRef<Path>, size: u64, proxied: bool, flags: &[&str]) -> Self {
        Self {
            serves_kafka: false,
            environment: Vec::new(),
            members: (1..=size).map(|id| (id, Member::new(proxied))).collect(),
            proxied,
            program: program.as_ref().to_owned(),
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            root: TempDir::new().unwrap(),
        }
    }

    /// Starts every node that is not running.
    pub fn start_all(&mut self) {
        for id in self.ids() {
            if self.members[&id].process.is_none() {
                self.start(id);
            }
        }
    }

    /// Gives a node a new address, which is also how one is added. If it runs, it is killed.
    /// Nodes learn of it from their flags when they next start.
    pub fn place(&mut self, id: u64) {
        self.members.insert(id, Member::new(self.proxied));
    }

    /// Does that for every node. The ports for Kafka's clients stay, since a client that runs can
    /// learn of a new one only through one that it knows.
    pub fn place_all(&mut self) {
        for member in self.members.values_mut() {
            *member = Member { kafka: member.kafka.clone(), ..Member::new(self.proxied) };
        }
    }

    /// Kills a node and forgets it. Its files stay.
    pub fn remove(&mut self, id: u64) {
        self.members.remove(&id);
    }

    /// The ids.
    pub fn ids(&self) -> Vec<u64> {
        self.members.keys().copied().collect()
    }

    /// Where others reach a node.
    pub fn address(&self, id: u64) -> &str {
        let member = &self.members[&id];
        member.proxy.as_ref().map_or(&member.listen, Proxy::address)
    }

    /// The URL with every node's address.
    pub fn url(&self) -> String {
        let addresses: Vec<_> = self.members.keys().map(|id| self.address(*id)).collect();
        format!("tidelog://{}", addresses.join(","))
    }

    /// What Kafka's clients take as `bootstrap.servers`.
    pub fn kafka_addresses(&self) -> String {
        Vec::from_iter(self.members.values().map(|member| member.kafka.as_str())).join(",")
    }

    /// A node's directory.
    pub fn dir(&self, id: u64) -> PathBuf {
        self.root.path().join(id.to_string())
    }

    /// The proxy in front of a node.
    pub fn proxy(&self, id: u64) -> &Proxy {
        self.members[&id].proxy.as_ref().expect("the cluster is proxied")
    }

    /// The command that runs a node.
    pub fn command(&self, id: u64) -> Command {
        let peers: Vec<_> =
            self.members.keys().map(|id| format!("{id}={}", self.address(*id))).collect();
        let mut command = Command::new(&self.program);
        command.arg("serve").arg(self.dir(id)).args(["--id", &id.to_string()]);
        command.args(["--listen", &self.members[&id].listen, "--peers", &peers.join(",")]);
        command.args(&self.flags).envs(self.environment.clone());
        if self.serves_kafka {
            command.args(["--kafka", &self.members[&id].kafka]);
        }
        command
    }

    /// Starts a node, killing it first if it runs.
    pub fn start(&mut self, id: u64) {
        self.kill(id);
        let messages =
            File::options().create(true).append(true).open(self.dir(id).with_extension("txt"));
        let mut command = self.command(id);
        let process = Process::spawn(command.stdin(Stdio::null()).stderr(messages.unwrap()));
        self.members.get_mut(&id).unwrap().process = Some(process);
    }

    /// Kills a node with SIGKILL, if it runs.
    pub fn kill(&mut self, id: u64) {
        self.members.get_mut(&id).unwrap().process = None;
    }

    /// Kills a node and removes its directory.
    pub fn wipe(&mut self, id: u64) {
        self.kill(id);
        std::fs::remove_dir_all(self.dir(id)).unwrap();
    }

    /// A node's process, if it was started and not killed.
    pub fn process(&mut self, id: u64) -> Option<&mut Process> {
        self.members.get_mut(&id)?.process.as_mut()
    }

    /// All that a node has written to stderr.
    pub fn messages(&self, id: u64) -> String {
        std::fs::read_to_string(self.dir(id).with_extension("txt")).unwrap_or_default()
    }

    /// Leaves the files in place for a look afterwards, and says where they are.
    pub fn keep_files(&mut self) -> &Path {
        self.root.disable_cleanup(true);
        self.root.path()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for id in self.ids().into_iter().filter(|_| std::thread::panicking()) {
            let messages = self.messages(id);
            let lines: Vec<_> = messages.lines().collect();
            eprintln!("--- node {id}\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
