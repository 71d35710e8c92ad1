//! Runs three real nodes under kills, freezes, partitions, slow links, damaged files and changes of
//! members, with clients at work, and then checks every copy against all that they were told.

mod bucket;
mod clients;
mod damage;
mod faults;
mod history;
mod kafka;
mod topics;
mod usage;
mod workers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use log_segment::Options;
use tidelog_testkit::{Cluster, Etcd, PATIENCE, S3Server};

use crate::bucket::Bucket;
use crate::clients::Clients;
use crate::faults::{Attacker, Fault};
use crate::history::{Fate, Id, identify};
use crate::kafka::KafkaClients;
use crate::topics::Topics;
use crate::usage::Usage;
use crate::workers::Workers;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Coordinator {
    Openraft,
    Etcd,
}

/// Runs real nodes under faults and checks the recorded history
#[derive(Parser)]
struct Arguments {
    /// The tidelog command; for etcd it needs that feature
    #[arg(long, default_value = "target/release/tidelog")]
    tidelog: PathBuf,
    /// How long the faults go on
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// One cluster runs for each, side by side
    #[arg(long, value_enum, value_delimiter = ',', default_value = "openraft,etcd")]
    coordinators: Vec<Coordinator>,
    /// The commit rule
    #[arg(long, default_value = "majority")]
    commit: String,
    /// Use only the default log
    #[arg(long)]
    no_topics: bool,
    /// A Python that has confluent-kafka, to run Kafka's clients as well
    #[arg(long, value_name = "PYTHON", conflicts_with = "no_topics")]
    kafka: Option<PathBuf>,
    /// Keep the topics' history in SeaweedFS, which fails too
    #[arg(long, conflicts_with = "no_topics")]
    bucket: bool,
    /// Only these faults [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    faults: Option<Vec<Fault>>,
    /// Chooses the faults, though not their timing [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Be a member of the consumer group. The test runs itself so.
    #[arg(long, hide = true, num_args = 2, value_names = ["URL", "JOURNAL"])]
    worker: Vec<String>,
}

fn main() -> ExitCode {
    let arguments = &Arguments::parse();
    if let [url, journal] = &arguments.worker[..] {
        workers::work(url, journal.as_ref());
    }
    let seed = arguments.seed.unwrap_or_else(|| fastrand::u64(..));
    println!("seed {seed}");
    let passed = scope(|scope| {
        let runs = arguments
            .coordinators
            .iter()
            .map(|kind| scope.spawn(move || run(arguments, *kind, seed)));
        runs.collect::<Vec<_>>().into_iter().all(|run| run.join().unwrap_or(false))
    });
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(arguments: &Arguments, coordinator: Coordinator, seed: u64) -> bool {
    let etcd = (coordinator == Coordinator::Etcd).then(Etcd::start);
    let settings = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&settings, "segment_bytes = '128KiB'\nscrub_interval = '5s'\nmax_lag = '2s'")
        .unwrap();
    let mut flags =
        vec!["--config", settings.path().to_str().unwrap(), "--commit", &arguments.commit];
    flags.extend(etcd.iter().flat_map(|etcd| ["--etcd", etcd.url()]));
    let bucket = arguments.bucket.then(Bucket::start);
    flags.extend(bucket.iter().flat_map(|_| bucket::FLAGS));
    let mut cluster = Cluster::new(&arguments.tidelog, 3, true, &flags);
    cluster
        .environment
        .extend(bucket.iter().flat_map(|it| S3Server::settings_at(it.proxy.address())));
    cluster.serves_kafka = arguments.kafka.is_some();
    cluster.start_all();
    let bootstrap = cluster.kafka_addresses().into();
    let random = fastrand::Rng::with_seed(seed ^ coordinator as u64);
    let allowed = arguments.faults.clone().unwrap_or_else(|| Fault::value_variants().to_vec());
    let mut attacker = Attacker { cluster, etcd, bucket, random, allowed, damaged: None };
    let clients =
        &Clients { addresses: attacker.addresses().into(), bootstrap, ..Clients::default() };
    clients.connect(PATIENCE).wait_healthy().unwrap();

    let mut topics = (!arguments.no_topics).then(|| Topics::create(clients, &arguments.commit));
    let start = |python| KafkaClients::start(clients, &arguments.commit, python);
    let mut kafka = arguments.kafka.as_deref().map(start);
    let mut workers = Workers::new();
    let (mut counts, mut usage) = (BTreeMap::new(), Usage::default());
    let appends = scope(|scope| {
        let kinds = [(30_000, 1), (30_000, 30), (1500, 10), (300, 10)].into_iter().enumerate();
        let write = |(writer, (timeout, burst))| {
            scope.spawn(move || clients.write(writer, Duration::from_millis(timeout), burst))
        };
        let writers: Vec<_> = kinds.map(write).collect();
        for place in 0..3 {
            scope.spawn(move || clients.tail(place));
        }
        scope.spawn(|| clients.audit());
        if let Some(topics) = &mut topics {
            scope.spawn(|| topics.fill(clients));
            scope.spawn(|| workers.run(clients));
            scope.spawn(|| {
                println!("{coordinator:?}: {} topics made and deleted", topics::churn(clients))
            });
        }
        if let Some(kafka) = &mut kafka {
            scope.spawn(|| kafka.run(clients));
        }
        let _stop = StopClients(clients);
        let began = Instant::now();
        while began.elapsed() < arguments.duration {
            let struck = attacker.strike();
            struck.iter().for_each(|(fault, _)| *counts.entry(*fault).or_insert(0) += 1);
            for wrong in attacker.relent(&struck) {
                clients.violation(format!("after {struck:?}: {wrong}"));
            }
            *clients.addresses.lock().unwrap() = attacker.addresses();
            *clients.bootstrap.lock().unwrap() = attacker.cluster.kafka_addresses();
            let (before, relented) = (clients.acknowledged.load(SeqCst), Instant::now());
            while clients.acknowledged.load(SeqCst) == before && relented.elapsed() < PATIENCE {
                sleep(Duration::from_millis(10));
            }
            let (now, pause) = (
                humantime::format_rfc3339_seconds(std::time::SystemTime::now()),
                relented.elapsed(),
            );
            eprintln!(
                "{now} {coordinator:?}: {struck:?}; at {before}, appends {pause:.1?} after mending"
            );
            if pause >= PATIENCE {
                clients.violation(format!("appends did not resume after {struck:?}"));
                break;
            }
            sleep(Duration::from_millis(attacker.random.u64(..1500)));
            usage.sample(&mut attacker.cluster);
        }
        drop(_stop);
        writers.into_iter().map(|writer| writer.join().unwrap()).collect()
    });

    let mut history = clients.history.lock().unwrap();
    history.appends = appends;
    let (patient, cluster) = (clients.connect(PATIENCE), &attacker.cluster);
    let copies =
        patient.wait_healthy().and_then(|_| patient.high_watermark()).map_err(|e| e.to_string());
    let copies = copies.and_then(|end| {
        cluster
            .ids()
            .into_iter()
            .map(|id| read_copy(&cluster.dir(id), end.0))
            .collect::<Result<Vec<_>, _>>()
    });
    let mut wrong = match &copies {
        Ok(copies) if copies.iter().all(|copy| *copy == copies[0]) => history.check(&copies[0]),
        Ok(_) => vec!["the copies differ".into()],
        Err(cause) => [std::slice::from_ref(cause), &history.violations[..]].concat(),
    };
    if let Some(topics) = topics {
        println!("{coordinator:?}: {} acknowledged in partitions", topics.acknowledged());
        wrong.extend(topics.check(&patient));
        let (summary, violations) = workers.check(clients);
        println!("{coordinator:?}: {summary}");
        wrong.extend(violations);
    }
    if let Some((summary, violations)) = kafka.map(|kafka| kafka.check(&patient)) {
        println!("{coordinator:?}: {summary}");
        wrong.extend(violations);
    }
    match attacker.bucket.as_ref().map(|bucket| bucket.check(&patient, topics::STEADY)) {
        Some(Ok(evicted)) => println!("{coordinator:?}: {evicted} only in the bucket"),
        Some(Err(violation)) => wrong.push(violation),
        None => {}
    }
    let (summary, violations) = usage.check(attacker.bucket.is_some());
    println!("{coordinator:?}: {summary}");
    wrong.extend(violations);
    let count =
        |wanted: fn(&Fate) -> bool| history.appends.iter().flatten().filter(|f| wanted(f)).count();
    println!(
        "{coordinator:?}: {} acknowledged, {} refused, {} unknown, {} offsets read; faults {counts:?}",
        count(|fate| matches!(fate, Fate::Acknowledged(_))),
        count(|fate| *fate == Fate::Refused),
        count(|fate| *fate == Fate::Unknown),
        history.reads.len(),
    );
    println!("{coordinator:?}: {} violations", wrong.len());
    wrong.iter().take(20).for_each(|violation| println!("  {violation}"));
    if !wrong.is_empty() {
        println!("  the nodes' files and messages are in {:?}", attacker.cluster.keep_files());
    }
    wrong.is_empty()
}

/// Ends the clients on a panic too, which would otherwise wait for them for ever.
struct StopClients<'a>(&'a Clients);

impl Drop for StopClients<'_> {
    fn drop(&mut self) {
        self.0.done.store(true, SeqCst);
    }
}

/// A node's own files up to `end`, allowing it time to catch up and to repair itself.
fn read_copy(dir: &Path, end: u64) -> Result<Vec<Id>, String> {
    let attempt = || {
        let log = Options::new().read_only(true).open(dir).map_err(|error| error.to_string())?;
        let mut ids = Vec::new();
        for entry in log.read(0..end).map_err(|error| error.to_string())? {
            let entry = entry.map_err(|error| error.to_string())?;
            let id = entry.value().and_then(identify);
            ids.push(
                id.ok_or_else(|| format!("the entry at offset {} is changed", entry.offset()))?,
            );
        }
        if ids.len() as u64 == end {
            Ok(ids)
        } else {
            Err(format!("it has {} of {end} entries", ids.len()))
        }
    };
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < PATIENCE => sleep(Duration::from_secs(1)),
            copy => return copy.map_err(|cause| format!("{dir:?}: {cause}")),
        }
    }
}
