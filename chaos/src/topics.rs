//! The clients that use topics meanwhile: one fills a topic that stays, and one makes, fills and
//! deletes another under the same name, again and again.

use std::thread::sleep;
use std::time::Duration;

use log_replica::blocking::{Client, Topic};
use log_replica::{ErrorKind, Record, TopicOptions, TopicStart};
use tidelog_testkit::PATIENCE;

use crate::clients::Clients;
use crate::history::{Fate, History, identify, value};

pub const STEADY: &str = "steady";
const BRIEF: &str = "brief";
pub const PARTITIONS: u32 = 12;

/// What each partition of the topic that stays was told. The partition's number is its writer's.
pub struct Topics(Vec<History>);

impl Topics {
    pub fn create(clients: &Clients, commit: &str) -> Self {
        let options = TopicOptions::new().partitions(PARTITIONS).set("commit", commit);
        let options = options.set("compression", "zstd").set("segment_bytes", "64KiB");
        clients.connect(PATIENCE).create_topic(STEADY, &options).unwrap();
        let history =
            |_| History { appends: vec![Vec::new(); PARTITIONS as usize], ..History::default() };
        Self((0..PARTITIONS).map(history).collect())
    }

    /// Appends in bursts to a few partitions, so that the others fall asleep, and reads them all.
    pub fn fill(&mut self, clients: &Clients) {
        let mut next = Vec::new();
        while clients.running() {
            let known = clients.addresses();
            let Ok(topic) = clients.connect(Duration::from_secs(3)).topic(STEADY) else { continue };
            while clients.running() && clients.addresses() == known {
                self.append(clients, &topic);
                let Ok(mut reader) = topic.read(TopicStart::Offsets(next.clone())) else {
                    continue;
                };
                for entry in reader.by_ref().map_while(Result::ok) {
                    self.0[entry.partition as usize]
                        .saw(entry.offset().0, entry.value().unwrap_or_default());
                }
                next = reader.next_offsets();
                sleep(Duration::from_millis(fastrand::u64(..200)));
            }
        }
    }

    fn append(&mut self, clients: &Clients, topic: &Topic) {
        let among = fastrand::u32(1..=PARTITIONS);
        let mut tickets = Vec::new();
        for index in (0..fastrand::u32(1..40)).map(|_| fastrand::u32(..among)) {
            let fates = &mut self.0[index as usize].appends[index as usize];
            let id = (index as usize, fates.len() as u64);
            fates.push(Fate::Unknown);
            tickets.push((id, topic.partition(index).and_then(|log| log.submit(&value(id)))));
        }
        for ((index, number), ticket) in tickets {
            self.0[index].appends[index][number as usize] = match ticket.and_then(|it| it.wait()) {
                Ok(offsets) => Fate::Acknowledged(offsets.start.0),
                Err(error) => clients.fate_of(&error),
            };
        }
    }

    pub fn acknowledged(&self) -> usize {
        let fates = self.0.iter().flat_map(|history| history.appends.iter().flatten());
        fates.filter(|fate| matches!(fate, Fate::Acknowledged(_))).count()
    }

    /// Everything in which the topic contradicts what its client was told.
    pub fn check(&self, client: &Client) -> Vec<String> {
        check_topic(client, STEADY, &self.0)
    }
}

/// Everything in which a topic contradicts the history of any of its partitions.
pub fn check_topic(client: &Client, name: &str, histories: &[History]) -> Vec<String> {
    let mut logs = vec![Vec::new(); histories.len()];
    let read =
        client.topic(name).and_then(|topic| topic.read(TopicStart::First)).and_then(|mut all| {
            all.try_for_each(|entry| {
                entry.map(|it| {
                    logs[it.partition as usize]
                        .push(it.value().and_then(identify).unwrap_or((usize::MAX, 0)))
                })
            })
        });
    let wrong = histories.iter().zip(&logs).flat_map(|(history, log)| history.check(log));
    read.err().map(|error| error.to_string()).into_iter().chain(wrong).collect()
}

/// Makes a topic, checks that it has its own entries and no others, and deletes it. Returns how
/// often all of that went through.
pub fn churn(clients: &Clients) -> u64 {
    let mut whole = 0;
    for life in (0u64..).take_while(|_| clients.running()) {
        let (client, stamp) = (clients.connect(Duration::from_secs(5)), life.to_le_bytes());
        let round = || {
            match client.delete_topic(BRIEF) {
                Err(error) if error.kind() != ErrorKind::NotALog => return Err(error),
                _ => {}
            }
            let topic =
                client.create_topic(BRIEF, &TopicOptions::new().partitions(fastrand::u32(1..5)))?;
            (0..8u8).try_for_each(|key| topic.append(Record::new(&stamp).key(&[key])).map(drop))?;
            topic.read(TopicStart::First)?.collect::<Result<Vec<_>, _>>()
        };
        match round() {
            Ok(entries)
                if entries.iter().any(|it| it.value() != Some(&stamp)) || entries.len() > 8 =>
            {
                clients.violation("a topic that was made again has entries of another".into());
            }
            Ok(_) => whole += 1,
            Err(_) => {}
        }
        // Some faults wait for a healthy cluster, which it is not while a topic is being made.
        sleep(Duration::from_millis(fastrand::u64(..3000)));
    }
    whole
}
