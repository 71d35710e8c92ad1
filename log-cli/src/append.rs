//! `tidelog append`. One thread reads and submits while the other waits for acknowledgements, so
//! neither holds the other up. Whatever goes wrong, the log holds a prefix of the input, and each
//! partition of a topic a prefix of its share.

mod sink;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read};
use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use clap::{Args, ValueEnum};
use tidelog::cluster::Config;
use tidelog::local::{Compaction, Options};
use tidelog::{Batch, Compression, Error, ErrorKind, Limits, Record, Result, Retention};

use self::sink::{Receipt, Sink};
use crate::json;
use crate::lines::Lines;
use crate::target::Target;
use crate::terminal::{self, invalid};

const BATCH_BYTES: usize = 1 << 20;
const BATCHES_IN_FLIGHT: usize = 1024;
/// JSON can spend this many bytes on each byte of an entry.
const JSON_INFLATION: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Format {
    /// An entry is exactly the bytes before each newline
    #[default]
    Lines,
    /// One object a line, with value, key, headers and timestamp
    Json,
}

#[derive(Debug, Args)]
pub struct Append {
    #[command(flatten)]
    target: Target,
    /// What to read [default: standard input]
    file: Option<PathBuf>,
    /// How entries are written in the input
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// Store each line of JSON unchanged, with this field as its key
    #[arg(long, value_name = "NAME")]
    key_field: Option<String>,
    /// Print each entry's offset once it is acknowledged; on a topic, after its partition
    #[arg(long)]
    print_offsets: bool,
    /// Compress what is appended. A directory remembers it [default: as the log or topic is set]
    #[arg(long, value_name = "none|lz4|zstd")]
    compression: Option<Compression>,
    #[command(flatten)]
    local: Local,
}

/// What a cluster sets with `serve`.
#[derive(Debug, Default, PartialEq, Args)]
#[command(next_help_heading = "For a directory")]
struct Local {
    /// Seal segments at this size [default: 1GiB, or 64MiB with compression or a bucket]
    #[arg(long, value_name = "SIZE", value_parser = Config::parse_size)]
    segment_bytes: Option<u64>,
    /// Drop the oldest segments while the log is larger than this
    #[arg(long, value_name = "SIZE", value_parser = Config::parse_size)]
    max_bytes: Option<u64>,
    /// Drop segments that are older than this
    #[arg(long, value_name = "TIME", value_parser = Config::parse_duration)]
    max_age: Option<Duration>,
    /// Keep only the newest entry of each key
    #[arg(long)]
    compact: bool,
    /// Refuse entries larger than this [default: 16MiB]
    #[arg(long, value_name = "SIZE", value_parser = Config::parse_size)]
    entry_bytes: Option<u64>,
    /// Keep the history at s3://BUCKET/PREFIX or file:///PATH too. The log remembers it and the next three
    #[arg(long, value_name = "URL")]
    bucket: Option<String>,
    /// With a bucket, keep only about this much on the disk
    #[arg(long, value_name = "SIZE", value_parser = Config::parse_size)]
    local_bytes: Option<u64>,
    /// With a bucket, keep only segments younger than this on the disk
    #[arg(long, value_name = "TIME", value_parser = Config::parse_duration)]
    local_age: Option<Duration>,
    /// With a bucket, let an entry wait this long for its upload [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = Config::parse_duration)]
    upload_interval: Option<Duration>,
}

impl Local {
    fn options(&self) -> Options {
        let (mut retention, mut limits) = (Retention::new(), Limits::default());
        (retention.max_bytes, retention.max_age) = (self.max_bytes, self.max_age);
        limits.entry_bytes = self.entry_bytes.map_or(limits.entry_bytes, |bytes| bytes as usize);
        let options = Options::new().retention(retention).limits(limits);
        let options = self.segment_bytes.into_iter().fold(options, Options::segment_bytes);
        let options = self.bucket.iter().fold(options, Options::bucket);
        let options = self.local_bytes.into_iter().fold(options, Options::local_bytes);
        let options = self.local_age.into_iter().fold(options, Options::local_age);
        let options = self.upload_interval.into_iter().fold(options, Options::upload_interval);
        if self.compact { options.compaction(Compaction::new()) } else { options }
    }
}

impl Append {
    pub fn run(mut self) -> Result<()> {
        if self.target.is_cluster() && self.local != Local::default() {
            return Err(invalid(
                "segment size, retention, limits and bucket of a cluster are set by `serve` and `topic alter`",
            ));
        }
        if self.key_field.is_some() && self.format == Format::Json {
            return Err(invalid(
                "--key-field stores whole lines, and --format json takes them apart: drop one",
            ));
        }
        self.target.access.compression = self.compression;
        if self.compression.is_some_and(|it| it != Compression::None)
            && self.target.is_default_log()?
        {
            terminal::say(
                "the default log takes plain batches: to pack it, start its nodes with --compression",
            );
        }
        // The input comes first, so that a wrong name makes no log.
        let (input, size) = self.input()?;
        let _ = tracing_subscriber::fmt()
            .with_env_filter("log_segment=warn")
            .with_writer(io::stderr)
            .with_ansi(io::stderr().is_terminal())
            .try_init();
        let (sink, log) = match self.target.open_topic()? {
            Some(topic) => (Sink::Topic(topic, Vec::new()), None),
            None => {
                let log = self.target.open(self.local.options())?;
                (Sink::Log(log.clone(), Batch::new()), Some(log))
            }
        };
        let segment_bytes =
            self.local.segment_bytes.or(self.local.max_bytes.map(|bytes| bytes / 4));
        let (tickets, submitted) = sync_channel(BATCHES_IN_FLIGHT);
        let mut feeder = Feeder {
            limits: sink.limits()?,
            sink,
            format: self.format,
            batch_bytes: segment_bytes
                .map_or(BATCH_BYTES, |bytes| BATCH_BYTES.min(bytes as usize / 4)),
            line: 0,
            tickets,
        };
        let bar = size.filter(|_| !self.print_offsets).map(terminal::progress_bar);
        let input: Box<dyn Read + Send> = match &bar {
            Some(bar) => Box::new(bar.wrap_read(input)),
            None => input,
        };
        // It may be blocked on its input when an append fails, so nobody waits for it.
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = feeder.feed(input, self.key_field.as_deref()) {
                let _ = feeder.tickets.send(Err(error));
            }
        })?;
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        let outcome = submitted
            .into_iter()
            .try_for_each(|receipt| receipt?.wait(self.print_offsets.then_some(&mut out)));
        bar.inspect(|bar| bar.finish_and_clear());
        outcome.and(log.map_or(Ok(()), |log| log.close()))
    }

    fn input(&self) -> Result<(Box<dyn Read + Send>, Option<u64>)> {
        let Some(path) = self.file.as_ref().filter(|path| path.as_os_str() != "-") else {
            return Ok((Box::new(io::stdin()), None));
        };
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
        match opened.map_err(|error| invalid(format!("cannot read {path:?}: {error}")))? {
            (about, _) if about.is_dir() => {
                Err(invalid(format!("{path:?} is a directory, not a file")))
            }
            (about, file) => Ok((Box::new(file), about.is_file().then_some(about.len()))),
        }
    }
}

struct Feeder {
    sink: Sink,
    limits: Limits,
    format: Format,
    batch_bytes: usize,
    /// How many lines have been read.
    line: u64,
    tickets: SyncSender<Result<Receipt>>,
}

impl Feeder {
    fn feed(&mut self, input: impl Read, key_field: Option<&str>) -> Result<()> {
        let mut lines = Lines::new(input);
        let inflation = if self.format == Format::Json { JSON_INFLATION } else { 1 };
        while lines.fill().map_err(|error| Error::io("read", "the input".as_ref(), &error))? {
            while let Some(line) = lines.next_line() {
                self.line += 1;
                let added = match (self.format, key_field) {
                    (Format::Json, _) => json::parse(line, |record| self.add(record)),
                    (Format::Lines, None) => Ok(Some(self.add(Record::new(line)))),
                    (Format::Lines, Some(name)) => json::key_field(line, name)
                        .map(|key| key.map(|key| self.add(Record::new(line).key(key.as_bytes())))),
                };
                added.map_err(|cause| self.refuse(ErrorKind::InvalidInput, cause))?.transpose()?;
            }
            self.submit()?;
            let limit = self.limits.entry_bytes;
            if lines.unfinished_bytes() > limit.saturating_mul(inflation) {
                self.line += 1;
                let cause = format!(
                    "the entry is past the limit of {limit} bytes: split it or raise the limit"
                );
                return Err(self.refuse(ErrorKind::TooLarge, cause));
            }
        }
        Ok(())
    }

    fn add(&mut self, record: Record<'_>) -> Result<()> {
        self.limits.check(&record).map_err(|cause| self.refuse(ErrorKind::TooLarge, cause))?;
        let room = self.batch_bytes.min(self.limits.batch_bytes / 2);
        if self.sink.batch_bytes().is_some_and(|bytes| bytes + record.bytes() > room) {
            self.submit()?;
        }
        // What a topic has taken so far is under way, and its outcome comes before this error.
        self.sink.push(record).or_else(|error| self.submit().and(Err(error)))
    }

    /// Stores what came before the current line, and makes the error for that line.
    fn refuse(&mut self, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
        let stored = if self.line > 1 { "only the lines before it were" } else { "nothing was" };
        let refusal = Error::new(kind, format!("line {}: {cause} ({stored} stored)", self.line));
        self.submit().err().unwrap_or(refusal)
    }

    fn submit(&mut self) -> Result<()> {
        let Some(receipt) = self.sink.submit()? else { return Ok(()) };
        self.tickets
            .send(Ok(receipt))
            .map_err(|_| Error::new(ErrorKind::Closed, "an append failed"))
    }
}
