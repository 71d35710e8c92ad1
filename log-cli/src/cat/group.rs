//! `tidelog cat --group`. It commits only entries that have reached the output, or that `--key`
//! leaves out.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tidelog::cluster::blocking::Client;
use tidelog::{Consumer, ConsumerEvent, ConsumerOptions, ErrorKind, Offset, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::selection::Verdict;
use super::{COMMIT_EVERY, Cat};
use crate::terminal::output_error;

/// While nothing comes, it looks this often whether it should end.
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// How long a signal waits for an output that is blocked.
const SIGNAL_PATIENCE: Duration = Duration::from_secs(2);

/// Gives a flag that SIGTERM and SIGINT set. If the command does not end soon after, this ends it.
fn catch_signals() -> Result<Arc<AtomicBool>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let listen = |kind| runtime.block_on(async { signal(kind) });
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let is_stopping = Arc::new(AtomicBool::new(false));
    let flag = is_stopping.clone();
    std::thread::Builder::new().spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        });
        flag.store(true, Ordering::Relaxed);
        std::thread::sleep(SIGNAL_PATIENCE);
        std::process::exit(1);
    })?;
    Ok(is_stopping)
}

/// Whether the group has handled all of a topic that is below `ends`.
fn has_reached(client: &Client, group: &str, topic: &str, ends: &[Option<Offset>]) -> Result<bool> {
    let partitions = client.describe_group(group)?.partitions;
    let mut pairs = partitions.iter().filter(|it| it.topic == topic).zip(ends);
    Ok(pairs.all(|(it, end)| it.lag == Some(0) || end.is_some() && it.offset >= *end))
}

fn commit(consumer: &Consumer, out: &mut impl Write) -> Result<()> {
    out.flush().map_err(output_error)?;
    match consumer.commit_all() {
        // The partitions have gone to another member, which prints those entries again.
        Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
        committed => committed,
    }
}

impl Cat {
    pub(super) fn print_group(&self, group: &str, out: &mut impl Write) -> Result<()> {
        let (client, name) = self.target.connect_to_topic("--group")?;
        let (topic, is_stopping) = (client.topic(&name)?, catch_signals()?);
        let partitions = topic.describe()?.partitions.into_iter();
        let ends: Vec<_> = partitions.map(|it| it.leader.map(|_| it.high_watermark)).collect();
        let options = ConsumerOptions::new().skip_gone(self.skip_gone);
        let options =
            self.session_timeout.into_iter().fold(options, ConsumerOptions::session_timeout);
        let consumer = topic.consume(group, &options)?;
        let mut run = || loop {
            let printed = self.print_events(&consumer, &is_stopping, out)?;
            commit(&consumer, out).and(printed)?;
            if is_stopping.load(Ordering::Relaxed)
                || !self.follow && has_reached(&client, group, &name, &ends)?
            {
                return Ok(());
            }
        };
        run().and(consumer.close())
    }

    /// Prints until it is time to commit. The outer error is the output's, after which nothing counts
    /// as read.
    fn print_events(
        &self,
        consumer: &Consumer,
        is_stopping: &AtomicBool,
        out: &mut impl Write,
    ) -> Result<Result<()>> {
        let (start, mut patience) = (Instant::now(), LOOK_EVERY);
        while !is_stopping.load(Ordering::Relaxed) && start.elapsed() < COMMIT_EVERY {
            match consumer.next_event(patience) {
                Ok(Some(ConsumerEvent::Entry(entry))) => {
                    if self.selection.judge(&entry) == Verdict::Print {
                        self.print(&entry, Some(entry.partition), out).map_err(output_error)?;
                    }
                    patience = Duration::ZERO;
                }
                Ok(None | Some(ConsumerEvent::Revoked(_))) => break,
                Ok(Some(_)) => {}
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(Ok(()))
    }
}
