//! An S3 server for the topics' history, and the check of what it holds in the end.

use std::thread::sleep;
use std::time::{Duration, Instant};

use log_replica::blocking::Client;
use log_segment::{Options, Result};
use tidelog_testkit::{PATIENCE, Proxy, S3Server};

pub const URL: &str = "s3://history/chaos";

/// Every topic then keeps next to nothing on the disks.
pub const FLAGS: [&str; 4] =
    ["--bucket", URL, "--topic-defaults", "local_bytes=0,local_age=2s,upload_interval=500ms"];

pub struct Bucket {
    pub server: S3Server,
    /// The nodes reach the server through this.
    pub proxy: Proxy,
}

impl Bucket {
    pub fn start() -> Self {
        let server = S3Server::start().expect("--bucket needs SeaweedFS");
        Self { proxy: Proxy::start(server.address()), server }
    }

    /// Compares it with each partition of `topic`. Gives how many entries the leaders have evicted.
    pub fn check(&self, client: &Client, topic: &str) -> Result<u64, String> {
        let (options, mut evicted) =
            (log_bucket::enable_with(Options::new(), self.server.settings()), 0);
        let opened = client.topic(topic).map_err(|error| error.to_string())?;
        for index in 0..opened.partitions() {
            let compare = || -> Result<Option<u64>> {
                let (log, url) = (opened.partition(index)?, format!("{URL}/{topic}/{index}"));
                let values = |entry: Result<log_segment::Entry>| {
                    entry.map(|it| (it.offset(), it.value().map(<[u8]>::to_vec)))
                };
                let served: Vec<_> =
                    log.read_linearizable(..)?.map(values).collect::<Result<_>>()?;
                let published: Result<Vec<_>> =
                    options.open_bucket(&url)?.read(..)?.map(values).collect();
                let local_offset = log.stats()?.bucket.map(|it| it.local_offset.0);
                Ok(local_offset.filter(|_| published.as_ref().is_ok_and(|it| *it == served)))
            };
            let began = Instant::now();
            evicted += loop {
                match compare() {
                    Ok(Some(evicted)) => break evicted,
                    _ if began.elapsed() < PATIENCE => sleep(Duration::from_secs(1)),
                    last => {
                        return Err(format!("the bucket differs from {topic}/{index}: {last:?}"));
                    }
                }
            };
        }
        Ok(evicted)
    }
}
