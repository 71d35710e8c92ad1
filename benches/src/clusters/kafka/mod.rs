//! tidelog beside a real Kafka. One Java client with the same settings drives both.

mod servers;

use std::path::Path;
use std::time::{Duration, Instant};

use log_replica::TopicStart;
use tidelog_testkit::Signal;

use self::servers::{JARS, JavaClient, Servers};
use crate::report::{RATE, Report, Table};
use crate::{Run, hooks};

const PARTITIONS: u32 = 12;
const REPLAYED: u32 = 2_000_000;
const CPU: &str = "µs of the servers' CPU for each entry";

/// A name, which of the two clusters, and the topic's setting.
type Contender = (&'static str, usize, &'static str);

const TIDELOG: Contender = ("tidelog", 0, "commit=majority");
const IN_SYNC: Contender = ("tidelog, commit=in-sync", 0, "commit=in-sync");
const SYNCING: Contender = ("Kafka, flush.messages=1", 1, "flush.messages=1");
const KAFKA: Contender = ("Kafka, not syncing", 1, "");
const ALL: &[Contender] = &[TIDELOG, IN_SYNC, SYNCING, KAFKA];

/// A name, what it is, and the client's words.
const FLOODS: [(&str, &str, &str); 4] = [
    ("X1", "1 KB, default batches", "values=random"),
    ("X1b", "1 KB, batches of 256 KiB", "values=random batch.size=262144"),
    ("X1s", "1 KB, 1 ms added to each sync", "values=random"),
    ("X2", "100 B of JSON, lz4", "values=json compression.type=lz4"),
];

struct Bench<'a> {
    run: &'a Run,
    client: JavaClient,
    clusters: [Option<Servers>; 2],
}

pub fn run(run: &Run, report: &mut Report) {
    let names = ["X1", "X1b", "X1s", "X2", "X3", "X4", "X5", "X6"];
    let (wants_load, wants_failover) = (names.iter().any(|it| run.wants(it)), run.wants("X7"));
    if (wants_load || wants_failover) && !Path::new(JARS).exists() {
        return println!("X is left out: `make kafka-tools` fetches Kafka");
    }
    if wants_load {
        let mut bench = Bench::start(run, report);
        for (name, about, words) in FLOODS.into_iter().filter(|it| run.wants(it.0)) {
            bench.flood(name, about, words).into_iter().for_each(|table| report.add(table));
        }
        if run.wants("X3") {
            let about = "10,000 x 1 KB a second: latency from producer to consumer";
            let loads = ALL.iter().map(|&it| (it.0.to_owned(), it, 1)).collect();
            bench.steady("X3", about, loads, 10_000).into_iter().for_each(|it| report.add(it));
        }
        if run.wants("X6") {
            let about = "2,000 x 1 KB a second over more partitions, consumers and producers";
            let load = |times| (format!("{times} x (12, 4, 4)"), TIDELOG, times);
            bench
                .steady("X6", about, vec![load(1), load(10)], 2000)
                .into_iter()
                .for_each(|it| report.add(it));
        }
        if run.wants("X4") {
            bench.replay().into_iter().for_each(|table| report.add(table));
        }
    }
    if wants_failover {
        failovers(run).into_iter().for_each(|table| report.add(table));
    }
}

impl<'a> Bench<'a> {
    /// Starts both clusters, and has each JVM compile its paths for writing and reading.
    fn start(run: &'a Run, report: &mut Report) -> Self {
        let mut table = Table::new("X5", "three empty nodes: until the first acknowledgement", "s");
        let mut bench = Self { run, client: JavaClient::start(), clusters: [None, None] };
        // Kafka goes first, so that the client has started by the time that either is timed.
        for (name, cluster, _) in [KAFKA, TIDELOG].into_iter().filter(|it| run.includes(it.0)) {
            let start = Instant::now();
            let mut servers =
                if cluster == 0 { Servers::tidelog(run) } else { Servers::kafka(run, "") };
            servers.create(&mut bench.client, PARTITIONS, "");
            let [_, _, _] =
                bench.client.ask("produce", &servers, "values=random count=1 millis=1000");
            table.add(name, start.elapsed().as_secs_f64());
            servers.delete(&mut bench.client);
            bench.clusters[cluster] = Some(servers);
        }
        for contender in bench.among(&[KAFKA, SYNCING, TIDELOG]) {
            bench.flood_once(contender, "values=random", run.kafka_warm_up_seconds, false);
        }
        if run.wants("X5") {
            report.add(table);
        }
        bench
    }

    fn among(&self, contenders: &[Contender]) -> Vec<Contender> {
        contenders.iter().copied().filter(|it| self.run.includes(it.0)).collect()
    }

    fn with_topic(
        &mut self,
        (_, cluster, setting): Contender,
        partitions: u32,
    ) -> (&mut JavaClient, &Servers) {
        let servers = self.clusters[cluster].as_mut().unwrap();
        servers.create(&mut self.client, partitions, setting);
        (&mut self.client, servers)
    }

    /// The rate, and the CPU for each entry.
    fn flood_once(&mut self, who: Contender, words: &str, seconds: u32, is_slow: bool) -> [f64; 2] {
        let (client, servers) = self.with_topic(who, PARTITIONS);
        servers.set_slow_syncs(is_slow);
        let (words, cpu) =
            (format!("{words} count={} millis={seconds}000", i32::MAX), servers.nodes.cpu_micros());
        let [count, seconds, sum] = client.ask("produce", servers, &words);
        let cpu = servers.nodes.cpu_micros() - cpu;
        servers.set_slow_syncs(false);
        let [found, _, found_sum] = client.ask("consume", servers, "");
        assert_eq!((found, found_sum), (count, sum), "{} lost or changed data", who.0);
        servers.delete(client);
        [count / seconds, cpu / count]
    }

    fn flood(&mut self, name: &str, about: &str, words: &str) -> [Table; 2] {
        let (mut tables, is_slow) =
            ([RATE, CPU].map(|unit| Table::new(name, about, unit)), name == "X1s");
        // Each load takes other paths through the JVMs, which must be compiled first.
        for who in self.among(&[KAFKA]).into_iter().filter(|_| !is_slow) {
            self.flood_once(who, words, self.run.kafka_warm_up_seconds, false);
        }
        for _ in 0..self.run.rounds {
            for who in self.among(if is_slow { &ALL[..3] } else { ALL }) {
                let figures = self.flood_once(who, words, self.run.kafka_seconds, is_slow);
                tables.iter_mut().zip(figures).for_each(|(table, it)| table.add(who.0, it));
            }
        }
        tables
    }

    /// Each load has a name, and so many times the partitions and the clients.
    fn steady(
        &mut self,
        name: &str,
        about: &str,
        loads: Vec<(String, Contender, u32)>,
        rate: u32,
    ) -> [Table; 4] {
        let units = ["p50, ms", "p99, ms", CPU, "MiB resident, all three"];
        let (mut tables, run) = (units.map(|unit| Table::new(name, about, unit)), self.run);
        let clients = if name == "X3" { 1 } else { 4 };
        // Round 0 warms up the paths of small requests.
        for round in 0..=run.rounds {
            for (label, who, times) in loads.iter().filter(|it| run.includes(it.1.0)) {
                let (client, servers) = self.with_topic(*who, PARTITIONS * times);
                let (clients, seconds, cpu) =
                    (clients * times, run.kafka_seconds, servers.nodes.cpu_micros());
                let words =
                    format!("rate={rate} clients={clients} millis={seconds}000 linger.ms=0");
                let [count, p50, p99] = client.ask("latency", servers, &words);
                let figures = [
                    p50,
                    p99,
                    (servers.nodes.cpu_micros() - cpu) / count,
                    servers.nodes.resident_mib(),
                ];
                servers.delete(client);
                if round > 0 {
                    tables.iter_mut().zip(figures).for_each(|(table, it)| table.add(label, it));
                }
            }
        }
        tables
    }

    fn replay(&mut self) -> [Table; 4] {
        let mut tables =
            [("warm", RATE), ("warm", CPU), ("cold", RATE), ("cold", CPU)].map(|(cache, unit)| {
                Table::new("X4", &format!("one consumer replays 2 GB, {cache}"), unit)
            });
        let words = format!("values=random batch.size=262144 count={REPLAYED} millis={}", i32::MAX);
        let contenders = self.among(&[TIDELOG, KAFKA]);
        let fill = |who: Contender| {
            let (client, servers) = self.with_topic(who, PARTITIONS);
            let [_, _, sum] = client.ask("produce", servers, &words);
            (who, sum)
        };
        let filled = Vec::from_iter(contenders.into_iter().map(fill));
        let mut own = Table::new("X5", "X4 with tidelog's own client, warm", RATE);
        for _ in 0..self.run.rounds {
            for &((name, cluster, _), sum) in &filled {
                let servers = self.clusters[cluster].as_ref().unwrap();
                (0..3).for_each(|node| hooks::evict(&servers.nodes.dir(node)));
                // The cold pass warms the cache for the next.
                for pair in tables.chunks_mut(2).rev() {
                    let cpu = servers.nodes.cpu_micros();
                    let [count, seconds, found] = self.client.ask("consume", servers, "");
                    assert_eq!(
                        (count, found),
                        (REPLAYED.into(), sum),
                        "{name} lost or changed data"
                    );
                    pair[0].add(name, count / seconds);
                    pair[1].add(name, (servers.nodes.cpu_micros() - cpu) / count);
                }
                if cluster == 0 {
                    own.add(name, replay_with_own_client(servers, sum));
                }
            }
        }
        own.print();
        tables
    }
}

fn replay_with_own_client(servers: &Servers, sum: f64) -> f64 {
    let (topic, start) = (servers.own_client().topic(&servers.topic()).unwrap(), Instant::now());
    let checksum = |entry: log_replica::Result<log_replica::TopicEntry>| {
        u64::from(crc32fast::hash(entry.unwrap().value().unwrap()) >> 12)
    };
    assert_eq!(topic.read(TopicStart::First).unwrap().map(checksum).sum::<u64>() as f64, sum);
    f64::from(REPLAYED) / start.elapsed().as_secs_f64()
}

/// M4 through Kafka's client. The clusters take turns, since a thousand partitions keep Kafka busy at rest.
fn failovers(run: &Run) -> [Table; 2] {
    const VICTIM: usize = 2;
    // Without these, the client itself would wait 30 s for a frozen node.
    const CLIENT: &str = "request.timeout.ms=750 retry.backoff.ms=25 retry.backoff.max.ms=100 \
                          reconnect.backoff.ms=25 reconnect.backoff.max.ms=100 linger.ms=0";
    const HASTY: &str = "broker.session.timeout.ms=750 broker.heartbeat.interval.ms=150";
    let about = |how| format!("M4, with the node {how}");
    let mut tables = ["killed", "frozen"].map(|how| Table::new("X7", &about(how), "s"));
    let mut client = JavaClient::start();
    let contenders =
        [("Kafka", Some("")), ("Kafka, timeout of 750 ms", Some(HASTY)), ("tidelog", None)];
    for (name, settings) in contenders.into_iter().filter(|it| run.includes(it.0)) {
        let mut servers =
            settings.map_or_else(|| Servers::tidelog(run), |it| Servers::kafka(run, it));
        servers.create(&mut client, 1000, "");
        for _ in 0..run.rounds {
            for (table, signal) in tables.iter_mut().zip([Signal::KILL, Signal::STOP]) {
                let [] = client.ask("aim", &servers, &format!("node={} {CLIENT}", VICTIM + 1));
                std::thread::sleep(Duration::from_millis(fastrand::u64(300..2300)));
                servers.nodes.signal(VICTIM, signal);
                let [seconds] = client.ask("fire", &servers, "");
                table.add(name, seconds);
                match signal == Signal::KILL {
                    true => servers.nodes.spawn(VICTIM),
                    false => servers.nodes.signal(VICTIM, Signal::CONT),
                }
            }
        }
    }
    tables
}
