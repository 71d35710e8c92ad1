//! Checks that the nodes take no more of the machine as a run goes on.

use tidelog_testkit::Cluster;
use tidelog_testkit::usage::{descriptors, disk_bytes, status_field};

/// What is watched, and how much it may rise in any case.
const MEASURES: [(&str, f64); 3] =
    [("MiB of memory", 16.0), ("descriptors", 32.0), ("MiB of partitions on disk", 8.0)];

/// With fewer samples, a run is still warming up.
const LEAST_SAMPLES: usize = 40;

/// For each of [`MEASURES`], the greatest among the nodes at each look.
#[derive(Default)]
pub struct Usage([Vec<f64>; 3]);

impl Usage {
    /// The default log keeps its whole history for the check, and the journal has a fixed limit, so
    /// neither counts.
    pub fn sample(&mut self, cluster: &mut Cluster) {
        let mut most = [0.0; 3];
        for id in cluster.ids() {
            let topics = cluster.dir(id).join("topics");
            let disk = disk_bytes(&topics).saturating_sub(disk_bytes(&topics.join("journal")));
            let Some(process) = cluster.process(id).map(|it| it.0.id()) else { continue };
            let memory = status_field(process, "VmRSS:").unwrap_or(0.0) / 1024.0;
            let node = [memory, descriptors(process) as f64, disk as f64 / f64::from(1 << 20)];
            most = std::array::from_fn(|at| node[at].max(most[at]));
        }
        self.0.iter_mut().zip(most).for_each(|(samples, it)| samples.push(it));
    }

    /// The medians of each quarter of the run, and those that have risen by half since the second.
    /// Only partitions that `evict` to a bucket are expected to stay small.
    pub fn check(&self, evict: bool) -> (String, Vec<String>) {
        if self.0[0].len() < LEAST_SAMPLES {
            return ("too short to tell whether usage is flat".into(), Vec::new());
        }
        let (mut all, mut risen) = (Vec::new(), Vec::new());
        let measures = MEASURES.iter().zip(&self.0).take(if evict { 3 } else { 2 });
        for ((name, slack), samples) in measures {
            let quarters = Vec::from_iter(samples.chunks_exact(samples.len() / 4).map(median));
            let line = format!("{quarters:.0?} {name}");
            risen.extend(
                (quarters[3] > quarters[1] * 1.5 + slack).then(|| format!("a rise: {line}")),
            );
            all.push(line);
        }
        (format!("by quarters, {}", all.join(", ")), risen)
    }
}

fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rise_is_a_violation_and_a_spike_is_not() {
        let rising = || Vec::from_iter((0..100).map(|it| f64::from(it) * 10.0));
        let spiking = Vec::from_iter((0..100).map(|it| if it == 90 { 900.0 } else { 50.0 }));
        let usage = Usage([spiking, rising(), rising()]);
        assert_eq!(usage.check(false).1, ["a rise: [120, 370, 620, 870] descriptors"]);
        assert_eq!(usage.check(true).1.len(), 2);
    }
}
