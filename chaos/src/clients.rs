//! The clients that use the cluster while it is under attack, and record what they are told.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use log_replica::blocking::{Client, Reader};
use log_replica::{ClientOptions, Error, ErrorKind};

use crate::history::{Fate, History, value};

pub fn connect(addresses: &[String], timeout: Duration) -> Client {
    let url = format!("tidelog://{}", addresses.join(","));
    Client::unconnected(&url, ClientOptions::new().timeout(timeout)).unwrap()
}

#[derive(Default)]
pub struct Clients {
    /// Where the members are now. A client that was given other addresses starts anew.
    pub addresses: Mutex<Vec<String>>,
    /// The same for Kafka's clients, as `bootstrap.servers`.
    pub bootstrap: Mutex<String>,
    pub history: Mutex<History>,
    pub done: AtomicBool,
    /// The offset after the last entry acknowledged to anyone.
    pub acknowledged: AtomicU64,
}

impl Clients {
    pub fn addresses(&self) -> Vec<String> {
        self.addresses.lock().unwrap().clone()
    }

    pub fn connect(&self, timeout: Duration) -> Client {
        connect(&self.addresses(), timeout)
    }

    pub fn violation(&self, text: String) {
        self.history.lock().unwrap().violations.push(text);
    }

    pub fn running(&self) -> bool {
        !self.done.load(SeqCst)
    }

    fn expect_passing(&self, doing: &str, error: &Error) {
        if !matches!(
            error.kind(),
            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown | ErrorKind::Damaged
        ) {
            self.violation(format!("{doing} failed with {:?}: {error}", error.kind()));
        }
    }

    /// What became of an append that has failed.
    pub fn fate_of(&self, error: &Error) -> Fate {
        self.expect_passing("an append", error);
        if error.kind() == ErrorKind::OutcomeUnknown { Fate::Unknown } else { Fate::Refused }
    }

    /// Appends in bursts. A short timeout makes some appends fail, whose fate is checked too.
    pub fn write(&self, writer: usize, timeout: Duration, burst: u64) -> Vec<Fate> {
        let (mut known, mut fates) = (self.addresses(), Vec::new());
        let mut client = connect(&known, timeout);
        while self.running() {
            // While one of its addresses is still a member's, the client must find the rest itself.
            let now = self.addresses();
            if !now.iter().any(|address| known.contains(address)) {
                (client, known) = (connect(&now, timeout), now);
            }
            let numbers = fates.len() as u64..fates.len() as u64 + fastrand::u64(1..=burst);
            let submit = |number| {
                // Some bursts travel as one batch and some as a pipeline of several.
                sleep(Duration::from_micros(if fastrand::u8(..4) == 0 { 200 } else { 0 }));
                client.submit(&value((writer, number)))
            };
            for ticket in numbers.map(submit).collect::<Vec<_>>() {
                fates.push(match ticket.and_then(|ticket| ticket.wait()) {
                    Ok(offsets) => {
                        self.acknowledged.fetch_max(offsets.end.0, SeqCst);
                        Fate::Acknowledged(offsets.start.0)
                    }
                    Err(error) => self.fate_of(&error),
                });
            }
            sleep(Duration::from_millis(20));
        }
        fates
    }

    /// Records what the reader has at hand, and checks that it follows on from `next`.
    fn drain(&self, reader: &mut Reader, next: &mut u64) {
        match reader.next() {
            Some(Ok(entry)) => {
                if entry.offset().0 != *next {
                    self.violation(format!("a reader at offset {next} got {}", entry.offset()));
                }
                *next = entry.offset().0 + 1;
                self.history
                    .lock()
                    .unwrap()
                    .saw(entry.offset().0, entry.value().unwrap_or_default());
            }
            Some(Err(error)) => self.expect_passing("a read", &error),
            None => {}
        }
    }

    /// Follows the log, preferring the replica that is at this place among the members.
    pub fn tail(&self, place: usize) {
        let mut next = 0;
        while self.running() {
            let known = self.addresses();
            let client = connect(&known[place..=place], Duration::from_secs(5));
            let Ok(mut reader) = client.read(next..) else { continue };
            // Starting over now and then returns to the preferred replica.
            for _ in (0..5000).take_while(|_| self.running() && self.addresses() == known) {
                match reader.wait(Duration::from_millis(200)) {
                    Ok(true) => self.drain(&mut reader, &mut next),
                    Ok(false) => {}
                    Err(error) => self.expect_passing("a tail", &error),
                }
            }
        }
    }

    /// Checks from new connections that the confirmed mark covers every acknowledged append, and
    /// that a cursor never falls below where it was committed.
    pub fn audit(&self) {
        let mut committed = None;
        while self.running() {
            let (client, least) =
                (self.connect(Duration::from_secs(3)), self.acknowledged.load(SeqCst));
            match client.high_watermark() {
                Ok(mark) if mark.0 < least => {
                    self.violation(format!(
                        "the mark was confirmed as {mark} after {least} was acknowledged"
                    ));
                }
                Ok(_) => {}
                Err(error) => self.expect_passing("confirming the mark", &error),
            }
            let cursor = client.cursor("audit").unwrap();
            match cursor.offset() {
                Ok(now) if now < committed => {
                    self.violation(format!("a cursor went from {committed:?} back to {now:?}"));
                }
                Ok(now) if cursor.commit_if(now, least).is_ok() => committed = Some(least.into()),
                _ => {}
            }
            sleep(Duration::from_millis(100));
        }
    }
}
