//! The clients that use the group while it is under attack, and record what they are told.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use log_replica::blocking::{Client, Reader};
use log_replica::{ClientOptions, Error, ErrorKind};

use crate::history::{Fate, History, value};

#[derive(Default)]
pub struct Clients {
    pub url: String,
    pub history: Mutex<History>,
    pub done: AtomicBool,
    /// The offset after the last entry acknowledged to anyone.
    pub acknowledged: AtomicU64,
}

impl Clients {
    pub fn connect(&self, timeout: Duration) -> Client {
        Client::unconnected(&self.url, ClientOptions::new().timeout(timeout)).unwrap()
    }

    pub fn violation(&self, text: String) {
        self.history.lock().unwrap().violations.push(text);
    }

    fn running(&self) -> bool {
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

    /// Appends in bursts. A short timeout makes some appends fail, whose fate is checked too.
    pub fn write(&self, writer: usize, timeout: Duration, burst: u64) -> Vec<Fate> {
        let (client, mut fates) = (self.connect(timeout), Vec::new());
        while self.running() {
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
                    Err(error) => {
                        self.expect_passing("an append", &error);
                        if error.kind() == ErrorKind::OutcomeUnknown {
                            Fate::Unknown
                        } else {
                            Fate::Refused
                        }
                    }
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

    /// Follows the log, preferring the replica at this address.
    pub fn tail(&self, address: &str) {
        let options = ClientOptions::new().timeout(Duration::from_secs(5));
        let client = Client::unconnected(&format!("tidelog://{address}"), options).unwrap();
        let mut next = 0;
        while self.running() {
            let Ok(mut reader) = client.read(next..) else { continue };
            // Starting over now and then returns to the preferred replica.
            for _ in (0..5000).take_while(|_| self.running()) {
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
