//! tidelog beside its peers and the bare disk. `docs/performance.md` has the method.

mod bars;
#[cfg(feature = "groups")]
mod clusters;
mod compression;
mod costs;
mod data;
mod hooks;
mod many;
mod reads;
mod report;
mod stores;
mod writes;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

/// Runs the workloads, and prints each as a table with medians, spread and ratios
#[derive(Debug, Parser)]
pub struct Run {
    /// Workloads by name, such as W1 or W4r, or by letter, such as W [default: all]
    workloads: Vec<String>,
    /// How many interleaved rounds to take the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each contender writes in each round, in milliseconds
    #[arg(long, default_value_t = 1000)]
    millis: u64,
    /// How long G5 lasts
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    sustained_seconds: u64,
    /// How long each contender runs in each round of X
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    kafka_seconds: u32,
    /// How long each of the runs lasts that warm up the JVMs
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    kafka_warm_up_seconds: u32,
    /// Only these contenders, by the start of their names
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// A directory on the disk to measure
    #[arg(long, default_value_os_t = std::env::temp_dir())]
    dir: PathBuf,
    /// Draw the ratios into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Append to this log until killed. The benchmark runs itself so.
    #[arg(long, hide = true)]
    victim: Option<PathBuf>,
    /// Time one replay by this contender of this directory. As above.
    #[arg(long, hide = true, num_args = 2)]
    replay: Vec<String>,
    /// Be a node of a cluster, with this directory and these settings. As above.
    #[arg(long, hide = true, num_args = 1..)]
    node: Vec<String>,
}

impl Run {
    fn wants(&self, workload: &str) -> bool {
        let is_named = |name: &String| {
            [workload, &workload[..1]].iter().any(|it| it.eq_ignore_ascii_case(name))
        };
        self.workloads.is_empty() || self.workloads.iter().any(is_named)
    }

    fn includes(&self, contender: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| contender.starts_with(name))
    }

    fn time(&self) -> Duration {
        Duration::from_millis(self.millis)
    }

    /// An empty directory, on a disk that has nothing left to write for the contender before.
    fn scratch(&self) -> tempfile::TempDir {
        let dir = tempfile::tempdir_in(&self.dir).unwrap();
        hooks::settle(dir.path());
        dir
    }
}

fn main() {
    let run = Run::parse();
    if let Some(dir) = &run.victim {
        return bars::victim(dir);
    }
    if let [contender, dir] = &run.replay[..] {
        return reads::first_pass(contender, dir.as_ref());
    }
    #[cfg(feature = "groups")]
    if !run.node.is_empty() {
        return clusters::serve(&run.node);
    }
    let mut report = report::Report::default();
    writes::run(&run, &mut report);
    reads::run(&run, &mut report);
    #[cfg(feature = "groups")]
    clusters::run(&run, &mut report);
    bars::run(&run, &mut report);
    compression::run(&run, &mut report);
    costs::run(&run, &mut report);
    many::run(&run, &mut report);
    report.finish(run.chart.as_deref());
}
