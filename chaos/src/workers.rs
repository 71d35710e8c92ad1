//! Worker processes that read the topic which stays as one consumer group, while they are killed,
//! ended, frozen and added.
//!
//! They all append to one journal, a line for each entry that they handle and each commit that is
//! acknowledged. So the journal has the order in which those happened.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use log_replica::blocking::Client;
use log_replica::{ClientOptions, ConsumerEvent, ConsumerOptions};
use tempfile::NamedTempFile;
use tidelog_testkit::{PATIENCE, Process, Signal};

use crate::clients::Clients;
use crate::history::identify;
use crate::topics::{PARTITIONS, STEADY};

const GROUP: &str = "workers";
const WORKERS: usize = 4;
const SESSION_TIMEOUT: Duration = Duration::from_secs(2);

/// What a worker process does until it is ended.
pub fn work(url: &str, journal: &Path) -> ! {
    let mut journal = File::options().append(true).open(journal).unwrap();
    let mut note = |what: &str, partition: u32, offset: u64| {
        let line = format!("{} {what} {partition} {offset}\n", std::process::id());
        journal.write_all(line.as_bytes()).unwrap();
    };
    let options = ConsumerOptions::new().session_timeout(SESSION_TIMEOUT);
    let join = || Client::connect(url, ClientOptions::new())?.consume(GROUP, &[STEADY], &options);
    let consumer = std::iter::repeat_with(join)
        .find_map(|it| it.inspect_err(|_| sleep(SESSION_TIMEOUT)).ok())
        .unwrap();
    let mut uncommitted = BTreeMap::new();
    loop {
        let commits = match consumer.next_event(Duration::from_millis(100)) {
            Ok(Some(ConsumerEvent::Entry(entry))) => {
                let is_whole = entry
                    .value()
                    .and_then(identify)
                    .is_some_and(|id| id.0 == entry.partition as usize);
                note(
                    if is_whole { "handled" } else { "changed" },
                    entry.partition,
                    entry.offset().0,
                );
                uncommitted.insert(entry.partition, entry.offset().0 + 1);
                fastrand::u8(..20) == 0
            }
            Ok(Some(ConsumerEvent::Assigned(it))) => {
                note("assigned", it.partition, it.offset.map_or(0, u64::from));
                uncommitted.remove(&it.partition);
                false
            }
            _ => true,
        };
        if commits {
            uncommitted.retain(|&partition, &mut offset| {
                let committed = consumer.commit_offset(STEADY, partition, offset, "");
                committed.iter().for_each(|()| note("committed", partition, offset));
                committed.is_err()
                    && consumer.assignment().unwrap().iter().any(|it| it.1 == partition)
            });
        }
    }
}

pub struct Workers {
    journal: NamedTempFile,
    processes: Vec<Process>,
    /// The addresses that they were given.
    addresses: Vec<String>,
    faults: u64,
}

impl Workers {
    pub fn new() -> Self {
        Self {
            journal: NamedTempFile::new().unwrap(),
            processes: Vec::new(),
            addresses: Vec::new(),
            faults: 0,
        }
    }

    /// Starts workers until there are enough. Those that know only former addresses are replaced.
    fn add(&mut self, clients: &Clients) {
        let addresses = clients.addresses();
        if !addresses.iter().any(|it| self.addresses.contains(it)) {
            self.processes.clear();
            self.addresses.clone_from(&addresses);
        }
        while self.processes.len() < WORKERS {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--worker", &format!("tidelog://{}", addresses.join(","))]);
            self.processes.push(Process::spawn(command.arg(self.journal.path())));
        }
    }

    pub fn run(&mut self, clients: &Clients) {
        let pause = |longest: Duration| sleep(longest.mul_f64(fastrand::f64()));
        while clients.running() {
            self.add(clients);
            pause(SESSION_TIMEOUT);
            let mut victim = self.processes.swap_remove(fastrand::usize(..WORKERS));
            if let Some(status) = victim.ended() {
                clients.violation(format!("a worker ended by itself, with {status}"));
            }
            let signal = [Signal::KILL, Signal::TERM, Signal::STOP][fastrand::usize(..3)];
            victim.signal(signal);
            pause(2 * SESSION_TIMEOUT);
            if signal == Signal::STOP {
                victim.signal(Signal::CONT);
                self.processes.push(victim);
            }
            self.faults += 1;
        }
    }

    /// Lets the workers finish. Gives a summary, and everything that they did wrong.
    pub fn check(mut self, clients: &Clients) -> (String, Vec<String>) {
        self.add(clients);
        let (client, began) = (clients.connect(PATIENCE), Instant::now());
        let ends = loop {
            match client.describe_group(GROUP).map(|it| it.partitions) {
                Ok(all) if all.iter().all(|it| it.lag == Some(0)) => {
                    break all.iter().map(|it| it.offset.map_or(0, u64::from)).collect::<Vec<_>>();
                }
                last if began.elapsed() > PATIENCE => {
                    return (String::new(), vec![format!("the group does not catch up: {last:?}")]);
                }
                _ => sleep(Duration::from_millis(100)),
            }
        };
        self.processes.clear();
        let (repeats, wrong) = judge(&std::fs::read_to_string(&self.journal).unwrap(), &ends);
        let (entries, faults) = (ends.iter().sum::<u64>(), self.faults);
        (
            format!(
                "{entries} handled by a group, and {repeats} again, under {faults} faults of workers"
            ),
            wrong,
        )
    }
}

/// How many entries were handled again, and what is wrong. `ends` are the partitions' marks.
fn judge(journal: &str, ends: &[u64]) -> (u64, Vec<String>) {
    let (mut handled, mut committed) = ([0; PARTITIONS as usize], [0; PARTITIONS as usize]);
    // For each worker: where it goes on, and what was committed when it last wrote. It may have been
    // frozen since, with an entry in its hands.
    let mut workers = BTreeMap::new();
    let (mut repeats, mut wrong) = (0, Vec::new());
    for line in journal.lines() {
        let [worker, what, partition, offset] = line.split(' ').collect::<Vec<_>>()[..] else {
            continue;
        };
        let (partition, offset): (usize, u64) =
            (partition.parse().unwrap(), offset.parse().unwrap());
        let (next, known) = workers.entry(worker).or_insert((handled, committed));
        let fault = match what {
            "handled" if offset > handled[partition] => "one before it was skipped",
            "handled" if offset != next[partition] => "it is out of order",
            "handled" if offset < known[partition] => "it had been committed",
            "changed" => "it is not what was appended",
            _ => "",
        };
        wrong.extend((!fault.is_empty()).then(|| format!("worker {line}: {fault}")));
        match what {
            "assigned" => next[partition] = offset,
            "committed" => committed[partition] = committed[partition].max(offset),
            _ => {
                repeats += u64::from(offset < handled[partition]);
                (next[partition], handled[partition]) =
                    (offset + 1, handled[partition].max(offset + 1));
            }
        }
        *known = committed;
    }
    wrong.extend(
        (handled != ends).then(|| format!("the group has handled {handled:?} of {ends:?}")),
    );
    (repeats, wrong)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_skip_a_repeat_after_a_commit_and_a_missing_end_are_each_found() {
        let mut ends = [0; super::PARTITIONS as usize];
        ends[0] = 2;
        let start = "a assigned 0 0\na handled 0 0\n";
        for (rest, cause) in [
            ("b assigned 0 0\nb handled 0 0\nb handled 0 1\n", None),
            ("b assigned 0 2\nb handled 0 2\n", Some("skipped")),
            ("a committed 0 1\nb assigned 0 0\nb handled 0 0\n", Some("committed")),
            ("a handled 0 0\n", Some("order")),
            ("", Some("has handled")),
        ] {
            let (_, wrong) = super::judge(&format!("{start}{rest}"), &ends);
            assert_eq!(
                wrong.first().map(|it| it.contains(cause.unwrap())),
                cause.map(|_| true),
                "{wrong:?}"
            );
        }
    }
}
