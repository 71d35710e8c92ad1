//! Three nodes that speak Kafka's protocol, ours or Kafka's, and the Java client that drives both.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use log_replica::{TopicOptions, blocking};
use tidelog_testkit::usage::disk_bytes;
use tidelog_testkit::{Process, wait_until};

use super::super::cluster::{Nodes, Ports, System};
use super::super::tidelog::Tidelog;
use crate::{Run, hooks};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kafka");
pub const JARS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/kafka/jars");

fn java(flags: &str) -> Command {
    let mut command = Command::new("java");
    command.args(flags.split(' ')).arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=error");
    command.args(["-cp", &format!("{JARS}/*")]);
    command
}

/// `kafka/Load.java`, which says what its commands are.
pub struct JavaClient {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    _process: Process,
}

impl JavaClient {
    pub fn start() -> Self {
        let mut command = java("-Xms1g -Xmx1g -XX:+UseParallelGC");
        command.arg(format!("{SOURCES}/Load.java")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process::spawn(&mut command);
        let (input, output) = (process.0.stdin.take().unwrap(), process.0.stdout.take().unwrap());
        Self { input, output: BufReader::new(output), _process: process }
    }

    pub fn ask<const N: usize>(&mut self, command: &str, at: &Servers, words: &str) -> [f64; N] {
        let (address, mut line) = (at.address(), String::new());
        writeln!(self.input, "{command} {address} {} {words}", at.topic()).unwrap();
        assert!(self.output.read_line(&mut line).unwrap() > 0, "the client failed at {command}");
        Vec::from_iter(line.split_whitespace().map(|it| it.parse().unwrap())).try_into().unwrap()
    }
}

/// Each is a broker and a controller. The JVM's flags are those of Kafka's own start script.
fn kafka(dir: &Path, node: usize, all: &[Ports], more: &str) -> Command {
    let voters = Vec::from_iter((1..).zip(all).map(|(id, at)| format!("{id}@{}", at.clients)));
    let (Ports { clients: controller, peers: broker }, file) =
        (&all[node], dir.with_extension("ini"));
    let settings = format!(
        "node.id={} process.roles=broker,controller log.dirs={} controller.quorum.voters={} \
         listeners=PLAINTEXT://{broker},CONTROLLER://{controller} controller.listener.names=CONTROLLER \
         min.insync.replicas=2 socket.send.buffer.bytes=-1 socket.receive.buffer.bytes=-1 \
         replica.socket.receive.buffer.bytes=-1 auto.create.topics.enable=false \
         log.segment.delete.delay.ms=100 log.initial.task.delay.ms=100 {more}",
        node + 1,
        dir.display(),
        voters.join(",")
    );
    std::fs::write(&file, settings.replace(' ', "\n")).unwrap();
    if !dir.exists() {
        let mut format = java("-XX:TieredStopAtLevel=1");
        format.args(["kafka.tools.StorageTool", "format", "-t", "dGlkZWxvZy1iZW5jaGVzIQ", "-c"]);
        assert!(format.arg(&file).output().unwrap().status.success());
    }
    let mut command = java(
        "-Xms1g -Xmx1g -XX:+UseG1GC -XX:MaxGCPauseMillis=20 -XX:InitiatingHeapOccupancyPercent=35 \
         -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15",
    );
    command.arg("kafka.Kafka").arg(file);
    command
}

/// Kafka's clients reach each node at its second port.
pub struct Servers {
    pub nodes: Nodes,
    is_kafka: bool,
    topics_made: u32,
    flags: tempfile::TempDir,
}

impl Servers {
    fn start(
        run: &Run,
        is_kafka: bool,
        command: impl Fn(&Path, usize, &[Ports]) -> Command + 'static,
    ) -> Self {
        let flags = run.scratch();
        let (library, slow) = (flags.path().join("slow_syncs.so"), flags.path().join("slow"));
        let mut environment = vec![(hooks::SLOW_SYNCS_WHILE.into(), slow.display().to_string())];
        if is_kafka {
            let mut build = Command::new("cc");
            build
                .args(["-shared", "-fPIC", &format!("{SOURCES}/slow_syncs.c"), "-o"])
                .arg(&library);
            assert!(build.status().unwrap().success());
            environment.push(("LD_PRELOAD".into(), library.display().to_string()));
        }
        Self { nodes: Nodes::start(run, command, environment), is_kafka, topics_made: 0, flags }
    }

    pub fn tidelog(run: &Run) -> Self {
        Self::start(run, false, |dir, node, all| {
            let mut command = Tidelog::command(dir, node, all);
            command.args(["kafka", &all[node].peers]);
            command
        })
    }

    pub fn kafka(run: &Run, settings: &'static str) -> Self {
        Self::start(run, true, move |dir, node, all| kafka(dir, node, all, settings))
    }

    fn address(&self) -> String {
        self.nodes.ports.each_ref().map(|it| it.peers.as_str()).join(",")
    }

    pub fn topic(&self) -> String {
        format!("bench{}", self.topics_made)
    }

    pub fn own_client(&self) -> blocking::Client {
        let url = format!("tidelog://{}", self.nodes.ports[0].clients);
        let client = blocking::Client::unconnected(&url, Default::default()).unwrap();
        client.wait_healthy().map(|_| client).unwrap()
    }

    /// Makes a new topic the current one. `setting` is in the server's own terms.
    pub fn create(&mut self, client: &mut JavaClient, partitions: u32, setting: &str) {
        self.topics_made += 1;
        if self.is_kafka {
            let [] = client.ask("create", self, &format!("partitions={partitions} {setting}"));
            return;
        }
        let options = TopicOptions::new().partitions(partitions);
        let options = setting.split_once('=').into_iter().fold(options, |it, (a, b)| it.set(a, b));
        let client = self.own_client();
        client.create_topic(&self.topic(), &options).and_then(|_| client.wait_healthy()).unwrap();
    }

    /// Deletes the current topic, and waits until the disk has nothing left to do.
    pub fn delete(&self, client: &mut JavaClient) {
        let [] = client.ask("delete", self, "");
        let prefix = format!("{}-", self.topic());
        let is_left = |dir: PathBuf| {
            let files = [dir.join("topics"), dir].into_iter().flat_map(std::fs::read_dir).flatten();
            let mut left =
                files.flatten().filter(|it| it.file_name().to_string_lossy().starts_with(&prefix));
            left.any(|it| disk_bytes(&it.path()) > 0)
        };
        wait_until("the topic's files are gone", || !(0..3).any(|it| is_left(self.nodes.dir(it))));
        hooks::settle(self.flags.path());
    }

    pub fn set_slow_syncs(&self, are_slow: bool) {
        let flag = self.flags.path().join("slow");
        let _ = if are_slow { std::fs::write(flag, "") } else { std::fs::remove_file(flag) };
    }
}
