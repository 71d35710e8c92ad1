//! Plays many random histories and reports the violations, or the paths that were reached.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::Parser;
use clap::builder::PossibleValuesParser;
use log_replica::protocol::Bug;
use tidelog_sim::{BUGS, Run, Tally, groups, topics};

/// Hunts for lost, doubled or reordered entries in simulated tidelog clusters.
#[derive(Parser)]
struct Arguments {
    /// How many histories to play.
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The seed of the first.
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Plays this seed alone, and prints every event.
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "from"])]
    replay: Option<u64>,
    /// Plays histories of many logs, with topics being made, moved and deleted.
    #[arg(long)]
    topics: bool,
    /// With --topics, keeps them in a bucket that fails.
    #[arg(long, requires = "topics")]
    bucket: bool,
    /// Plays histories of a consumer group, whose members and coordinators come and go.
    #[arg(long, conflicts_with = "topics")]
    groups: bool,
    /// Plants a known bug in every node.
    #[arg(long, value_parser = PossibleValuesParser::new(all_bugs().map(|(name, _)| *name)))]
    plant: Option<String>,
    /// Goes on after a violation.
    #[arg(long)]
    keep_going: bool,
    /// How many threads to use [default: one for each core].
    #[arg(long)]
    threads: Option<std::num::NonZeroUsize>,
}

/// Fewer seeds than this need not reach every rare path.
const THOROUGH: u64 = 10_000;

/// A history usually takes a few hundredths of a second.
const PATIENCE: Duration = Duration::from_secs(30);

fn all_bugs() -> impl Iterator<Item = &'static (&'static str, Bug)> {
    BUGS.iter().chain(&topics::BUGS).chain(&groups::BUGS)
}

/// Ends the program if a history does not end, before it has used up the memory. `playing` has the
/// seeds that are under way, and when each began.
fn watch(playing: Arc<Mutex<BTreeMap<u64, Instant>>>) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(PATIENCE / 10);
            let playing = playing.lock().expect("no thread panics");
            if let Some((seed, _)) = playing.iter().find(|(_, began)| began.elapsed() > PATIENCE) {
                println!("seed {seed} does not end: to see why, run again with --replay {seed}");
                std::process::exit(1);
            }
        }
    });
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let run_seed = match arguments {
        Arguments { bucket: true, .. } => topics::run_seed_with_bucket,
        Arguments { topics: true, .. } => topics::run_seed,
        Arguments { groups: true, .. } => groups::run_seed,
        _ => tidelog_sim::run_seed,
    };
    let planted = all_bugs().find(|(name, _)| Some(*name) == arguments.plant.as_deref());
    let (bug, trace) = (planted.map(|&(_, bug)| bug), arguments.replay.is_some());
    let (from, seeds) =
        arguments.replay.map_or((arguments.from, arguments.seeds), |seed| (seed, 1));
    if !trace {
        std::panic::set_hook(Box::new(|_| {}));
    }
    let threads = arguments.threads.or(std::thread::available_parallelism().ok());
    let (next, began) = (AtomicU64::new(0), Instant::now());
    let found = Mutex::new((Tally::default(), 0, Vec::new()));
    let playing = Arc::new(Mutex::new(BTreeMap::new()));
    if !trace {
        watch(playing.clone());
    }
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for index in indexes.take_while(|&index| index < seeds) {
            let seed = from.wrapping_add(index);
            playing.lock().expect("no thread panics").insert(seed, Instant::now());
            let result = run_seed(Run { seed, bug, trace });
            playing.lock().expect("no thread panics").remove(&seed);
            let (tally, played, violations) = &mut *found.lock().expect("no thread panics");
            *played += 1u64;
            match result {
                Ok(reached) => tally.merge(&reached),
                Err(violation) => {
                    println!("{violation}");
                    violations.push(violation.seed);
                }
            }
            if !violations.is_empty() && !arguments.keep_going {
                return;
            }
            if played.is_multiple_of(THOROUGH) {
                eprintln!("{played} seeds, {} violations", violations.len());
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..threads.map_or(1, usize::from) {
            scope.spawn(work);
        }
    });

    let (tally, played, violations) = found.into_inner().expect("no thread panics");
    let seconds = began.elapsed().as_secs_f64();
    println!("{tally}{played} seeds in {seconds:.1} s, {} violations", violations.len());
    if let Some(first) = violations.iter().min() {
        println!("to see every event, run again with --replay {first}");
        return ExitCode::FAILURE;
    }
    if played >= THOROUGH && !arguments.topics && !tally.unreached().is_empty() {
        println!("never reached: {}", tally.unreached().join(", "));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
