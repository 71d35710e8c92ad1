//! Copies a file into a log on three node processes, kills the leader halfway, and checks that
//! every copy ends up equal to the file.
//!
//!     cargo run --release --example cluster [-- FILE]

use std::error::Error;
use std::io::Read;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use log_replica::{Client, ClientOptions, ClusterStatus, Config, Ticket, blocking};
use log_segment::Options;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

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
    println!("appending the {} lines of {file:?} to three nodes", lines.len());

    let mut nodes = Nodes::new()?;
    (1..=3).try_for_each(|id| nodes.start(id))?;
    let url = format!("tidelog://{}", nodes.addresses.join(","));
    let client = Client::connect(&url, ClientOptions::new().stop_on_error(true)).await?;
    show(&client.wait_healthy().await?);

    let (before, after) = lines.split_at(lines.len() / 2);
    append(&client, before).await?;

    // The leader dies with appends on their way. The client repeats those, and each is stored once.
    let leader = client.wait_healthy().await?.leader.ok_or("there is no leader")?.0 as usize;
    let (in_flight, rest) = after.split_at((after.len() / 10).min(1000));
    submit(&client, in_flight).await?;
    tokio::task::yield_now().await;
    let killed = Instant::now();
    nodes.kill(leader);
    println!("killed the leader, node {leader}, with SIGKILL");
    let (first, rest) = rest.split_at(rest.len().min(1));
    submit(&client, first).await?;
    client.sync().await?;
    client.high_watermark().await?;
    let failover = killed.elapsed();
    append(&client, rest).await?;

    println!("restarting node {leader}");
    nodes.start(leader)?;
    client.wait_healthy().await?;
    let end = client.high_watermark().await?.0;
    for id in 1..=3 {
        compare(&nodes.dir(id), end, &lines)
            .await
            .map_err(|cause| format!("node {id}: {cause}"))?;
    }
    show(&client.status().await?);
    println!("entries: {end}\ntime to fail over: {} ms", failover.as_millis());
    println!("verdict: all three copies equal the file");
    Ok(())
}

/// Queues the lines without waiting for them to commit, and returns the last ticket.
async fn submit(client: &Client, lines: &[&[u8]]) -> Result<Option<Ticket>> {
    let mut last = None;
    for line in lines {
        last = Some(client.submit(line).await?);
    }
    Ok(last)
}

async fn append(client: &Client, lines: &[&[u8]]) -> Result<()> {
    for part in lines.chunks(lines.len().div_ceil(4).max(1)) {
        if let Some(last) = submit(client, part).await? {
            last.await?;
        }
        show(&client.status().await?);
    }
    Ok(())
}

fn show(status: &ClusterStatus) {
    print!("  epoch {}   high-water mark {:>9}   log ends", status.epoch, status.high_watermark);
    for replica in &status.replicas {
        let note = match replica.reachable {
            true if status.leader == Some(replica.id) => "leader",
            true => "",
            false => "down",
        };
        print!("   {}: {:>9} {note:6}", replica.id, replica.next_offset);
    }
    println!();
}

/// Reads a node's own files, as another process may while it runs.
async fn compare(dir: &Path, end: u64, lines: &[&[u8]]) -> Result<()> {
    let log = Options::new().read_only(true).open(dir)?;
    let mut reader = log.read(..end)?;
    let (mut count, mut progressed) = (0, Instant::now());
    while count < end {
        let Some(entry) = reader.next().transpose()? else {
            if progressed.elapsed() > Duration::from_secs(30) {
                return Err(format!("its copy stops at offset {count} of {end}").into());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        if entry.value() != lines.get(count as usize).copied() {
            return Err(
                format!("offset {count} differs from line {} of the file", count + 1).into()
            );
        }
        (count, progressed) = (count + 1, Instant::now());
    }
    if count != lines.len() as u64 {
        return Err(format!("it has {count} entries, and the file {} lines", lines.len()).into());
    }
    Ok(())
}
