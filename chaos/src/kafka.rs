//! Kafka's own clients, in a Python process, on a topic of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::{scope, sleep};
use std::time::Duration;

use log_replica::TopicOptions;
use log_replica::blocking::Client;
use tidelog_testkit::{PATIENCE, Process};

use crate::clients::Clients;
use crate::history::{Fate, History, value};
use crate::topics::check_topic;

const TOPIC: &str = "kafka";
const PARTITIONS: usize = 6;

/// What the clients were told of each partition. The partition's number is its writer's.
pub struct KafkaClients {
    process: Process,
    histories: Vec<History>,
    /// The partitions and offsets that each group was given.
    groups: BTreeMap<String, BTreeSet<(usize, u64)>>,
}

impl KafkaClients {
    pub fn start(clients: &Clients, commit: &str, python: &Path) -> Self {
        let options = TopicOptions::new().partitions(PARTITIONS as u32).set("commit", commit);
        clients
            .connect(PATIENCE)
            .create_topic(TOPIC, &options.set("segment_bytes", "256KiB"))
            .unwrap();
        let bootstrap = clients.bootstrap.lock().unwrap().clone();
        let mut command = Command::new(python);
        command.args(["-c", include_str!("../kafka_clients.py"), &bootstrap, TOPIC]);
        let history = |_| History { appends: vec![Vec::new(); PARTITIONS], ..History::default() };
        Self {
            process: Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped())),
            histories: (0..PARTITIONS).map(history).collect(),
            groups: BTreeMap::new(),
        }
    }

    /// Produces in bursts until the run ends, and then waits for the groups to have read it all.
    pub fn run(&mut self, clients: &Clients) {
        let mut input = self.process.0.stdin.take().unwrap();
        let output = BufReader::new(self.process.0.stdout.take().unwrap());
        let produce = move || {
            let mut counts = [0; PARTITIONS];
            while clients.running() {
                let bootstrap = format!("bootstrap {}\n", clients.bootstrap.lock().unwrap());
                // It fails only if the process has ended, which is reported below.
                let _ = input.write_all(bootstrap.as_bytes());
                for partition in (0..fastrand::u32(1..40)).map(|_| fastrand::usize(..PARTITIONS)) {
                    let line = [value((partition, counts[partition])), b"\n".into()].concat();
                    counts[partition] += u64::from(input.write_all(&line).is_ok());
                }
                sleep(Duration::from_millis(fastrand::u64(..200)));
            }
            counts
        };
        let counts = scope(|scope| {
            let producing = scope.spawn(produce);
            output.lines().for_each(|line| self.note(&line.unwrap()));
            producing.join().unwrap()
        });
        for (partition, count) in counts.into_iter().enumerate() {
            self.histories[partition].appends[partition].resize(count as usize, Fate::Unknown);
        }
        let status = self.process.wait();
        if !status.success() {
            clients.violation(format!("Kafka's clients ended with {status}"));
        }
    }

    fn note(&mut self, line: &str) {
        let [what, partition, offset, rest] = *Vec::from_iter(line.splitn(4, ' ')) else {
            panic!("the clients printed {line:?}");
        };
        let (partition, offset): (usize, u64) =
            (partition.parse().unwrap(), offset.parse().unwrap());
        let history = &mut self.histories[partition];
        if what == "acknowledged" {
            let (fates, number) = (&mut history.appends[partition], rest.parse::<usize>().unwrap());
            fates.resize(fates.len().max(number + 1), Fate::Unknown);
            fates[number] = Fate::Acknowledged(offset);
        } else {
            history.saw(offset, rest.as_bytes());
            self.groups.entry(what.into()).or_default().insert((partition, offset));
        }
    }

    /// A summary, and everything in which the topic contradicts what the clients were told.
    pub fn check(&self, client: &Client) -> (String, Vec<String>) {
        let mut wrong = check_topic(client, TOPIC, &self.histories);
        let sent: usize = self.histories.iter().flat_map(|it| &it.appends).map(Vec::len).sum();
        for group in ["classic", "consumer"] {
            let given = self.groups.get(group).map_or(0, BTreeSet::len);
            if given != sent {
                wrong.push(format!("the {group} group was given {given} of {sent} records"));
            }
        }
        (format!("{sent} records through Kafka's clients"), wrong)
    }
}
