//! Sends a file through a partitioned topic on three node processes, to a consumer group of two
//! workers. It kills a node halfway, and checks that the workers and every copy have the whole file.
//!
//!     cargo run --release --example cluster [-- FILE]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::error::Error;
use std::io::Read;
use std::net::TcpListener;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use log_replica::{
    Client, ClientOptions, Config, Consumer, ConsumerOptions, ErrorKind, PartitionStatus, Record,
    Topic, TopicOptions, TopicStatus, blocking, partition_for_key,
};
use log_segment::Options;
use tokio::time::{sleep, timeout};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TOPIC: &str = "lines";
const PARTITIONS: u32 = 6;
const GROUP: &str = "workers";
const PAUSE: Duration = Duration::from_millis(10);

/// Set for the three children, which are this same program.
const NODE_ID: &str = "TIDELOG_EXAMPLE_NODE";

fn main() -> ExitCode {
    let ended = match std::env::var(NODE_ID) {
        Ok(id) => run_node(&id),
        Err(_) => run_until_interrupted(),
    };
    ended.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run_node(id: &str) -> Result<()> {
    let mut arguments = std::env::args_os().skip(1);
    let mut config = Config::new(arguments.next().ok_or("no directory")?).id(id.parse()?);
    config.set("peers", &arguments.next().ok_or("no peers")?.to_string_lossy())?;
    let node = blocking::Node::serve(config)?;
    // The parent holds the other end of stdin. However it ends, this node ends with it.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0);
    });
    Ok(node.stopped()?)
}

/// Three node processes and their directories. Dropping it ends and removes them.
struct Nodes {
    addresses: Vec<String>,
    processes: [Option<Child>; 3],
    root: tempfile::TempDir,
}

impl Nodes {
    fn new() -> Result<Self> {
        // These ports lie below those that the system gives to outgoing connections, so a killed
        // node finds its own still free.
        let first = 20_000 + (std::process::id() % 3_000 * 3) as u16;
        let candidates = (first..32_000).map(|port| format!("127.0.0.1:{port}"));
        let addresses: Vec<_> =
            candidates.filter(|at| TcpListener::bind(at).is_ok()).take(3).collect();
        if addresses.len() < 3 {
            return Err("there are no three free ports on 127.0.0.1".into());
        }
        Ok(Self { addresses, processes: [None, None, None], root: tempfile::tempdir()? })
    }

    fn dir(&self, id: usize) -> PathBuf {
        self.root.path().join(id.to_string())
    }

    fn start(&mut self, id: usize) -> Result<()> {
        let peers: Vec<_> =
            (1..).zip(&self.addresses).map(|(id, at)| format!("{id}={at}")).collect();
        let mut command = Command::new(std::env::current_exe()?);
        command.env(NODE_ID, id.to_string()).arg(self.dir(id)).arg(peers.join(","));
        self.processes[id - 1] = Some(command.stdin(Stdio::piped()).spawn()?);
        Ok(())
    }

    /// With SIGKILL: the node gets no chance to say or save anything.
    fn kill(&mut self, id: usize) {
        if let Some(mut process) = self.processes[id - 1].take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        (1..=3).for_each(|id| self.kill(id));
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run_until_interrupted() -> Result<()> {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.lock");
    let file = PathBuf::from(std::env::args_os().nth(1).unwrap_or(default.into()));
    tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
        ended = run(&file) => ended,
    }
}

async fn run(file: &Path) -> Result<()> {
    let text = std::fs::read(file).map_err(|cause| format!("cannot read {file:?}: {cause}"))?;
    let lines = text.split_inclusive(|byte| *byte == b'\n');
    let lines: Vec<_> = lines.map(|line| line.strip_suffix(b"\n").unwrap_or(line)).collect();
    println!("sending the {} lines of {file:?} through {PARTITIONS} partitions", lines.len());

    let mut nodes = Nodes::new()?;
    (1..=3).try_for_each(|id| nodes.start(id))?;
    let url = format!("tidelog://{}", nodes.addresses.join(","));
    let client = Client::connect(&url, ClientOptions::new().stop_on_error(true)).await?;
    client.wait_healthy().await?;
    let topic = client.create_topic(TOPIC, &TopicOptions::new().partitions(PARTITIONS)).await?;

    let options = ConsumerOptions::new();
    let workers = [topic.consume(GROUP, &options).await?, topic.consume(GROUP, &options).await?];
    let received = RefCell::new(BTreeMap::new());
    let failover = tokio::select! {
        Err(error) = work(&workers[0], &received) => return Err(error),
        Err(error) = work(&workers[1], &received) => return Err(error),
        failover = send(&client, &topic, &mut nodes, &lines) => failover?,
    };
    if !received.borrow().values().eq(&lines) {
        return Err("the workers have not put the file together again".into());
    }
    for id in 1..=3 {
        compare(&nodes.dir(id), &lines).await.map_err(|cause| format!("node {id}: {cause}"))?;
    }
    println!("entries: {}\ntime to fail over: {} ms", lines.len(), failover.as_millis());
    println!("verdict: the workers and all three copies have the whole file");
    Ok(())
}

/// One member of the group. It files each line under its number, so a repeat would do no harm.
async fn work(consumer: &Consumer, received: &RefCell<BTreeMap<usize, Vec<u8>>>) -> Result<()> {
    loop {
        while let Ok(entry) = timeout(PAUSE, consumer.next()).await {
            let entry = entry?;
            let number = str::from_utf8(entry.key().unwrap_or_default())?.parse()?;
            received.borrow_mut().insert(number, entry.value().unwrap_or_default().into());
        }
        match consumer.commit_all().await {
            // A partition has just moved to the other worker, which gets those entries again.
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            committed => committed?,
        }
    }
}

/// Appends the lines while a node dies and comes back, and waits until the group has committed
/// them all. Returns how long the failover took.
async fn send(
    client: &Client,
    topic: &Topic,
    nodes: &mut Nodes,
    lines: &[&[u8]],
) -> Result<Duration> {
    let half = lines.len() / 2;
    let in_flight = half + (half / 10).min(1000);
    submit(topic, lines, 0..half).await?;
    topic.sync().await?;
    client.wait_healthy().await?;
    let victim = show(client, topic).await?.partitions[0].leader.ok_or("there is no leader")?.0;

    // The node dies with appends on their way. The client repeats those, and each is stored once.
    submit(topic, lines, half..in_flight).await?;
    tokio::task::yield_now().await;
    let killed = Instant::now();
    nodes.kill(victim as usize);
    println!("killed node {victim} with SIGKILL");
    topic.sync().await?;
    for index in 0..PARTITIONS {
        topic.partition(index)?.high_watermark().await?;
    }
    let failover = killed.elapsed();
    submit(topic, lines, in_flight..lines.len()).await?;
    topic.sync().await?;
    show(client, topic).await?;

    println!("restarting node {victim}");
    nodes.start(victim as usize)?;
    client.wait_healthy().await?;
    while committed(client).await? < lines.len() as u64 {
        sleep(PAUSE).await;
    }
    show(client, topic).await?;
    Ok(failover)
}

/// Queues lines without waiting for them to commit. A line's key is its number.
async fn submit(topic: &Topic, lines: &[&[u8]], numbers: Range<usize>) -> Result<()> {
    for number in numbers {
        topic.submit(Record::new(lines[number]).key(number.to_string().as_bytes())).await?;
    }
    Ok(())
}

async fn committed(client: &Client) -> Result<u64> {
    let partitions = client.describe_group(GROUP).await?.partitions;
    Ok(partitions.iter().filter_map(|it| it.offset).map(u64::from).sum())
}

async fn show(client: &Client, topic: &Topic) -> Result<TopicStatus> {
    let status = topic.describe().await?;
    let leader = |it: &PartitionStatus| it.leader.map_or("-".into(), |id| id.to_string());
    println!(
        "  leaders {}   high-water marks {:?}   committed by the group {}",
        Vec::from_iter(status.partitions.iter().map(leader)).join(" "),
        Vec::from_iter(status.partitions.iter().map(|it| it.high_watermark.0)),
        committed(client).await?
    );
    Ok(status)
}

/// Checks that a node's own files have each line once, and in order. Another process may read them
/// while the node runs.
async fn compare(node: &Path, lines: &[&[u8]]) -> Result<()> {
    for index in 0..PARTITIONS {
        let prefix = format!("{TOPIC}-{index}-");
        let mut dirs = std::fs::read_dir(node.join("topics"))?.flatten();
        let dir = dirs.find(|it| it.file_name().to_string_lossy().starts_with(&prefix));
        let log = Options::new().read_only(true).open(dir.ok_or("it lacks a partition")?.path())?;
        let is_here =
            |number: &usize| partition_for_key(number.to_string().as_bytes(), PARTITIONS) == index;
        let (mut reader, mut progressed) = (log.read(..)?, Instant::now());
        let mut numbers = (0..lines.len()).filter(is_here).peekable();
        loop {
            match (reader.next().transpose()?, numbers.peek()) {
                (None, None) => break,
                (None, Some(_)) if progressed.elapsed() < Duration::from_secs(30) => {
                    sleep(PAUSE).await
                }
                (Some(entry), Some(&number)) if entry.value() == Some(lines[number]) => {
                    (_, progressed) = (numbers.next(), Instant::now());
                }
                _ => return Err(format!("partition {index} differs from the file").into()),
            }
        }
    }
    Ok(())
}
