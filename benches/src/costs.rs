//! What one append costs the process, counted rather than timed.

use crate::report::{Report, Table};
use crate::stores::TIDELOG;
use crate::writes::WORKLOADS;
use crate::{Run, hooks};

pub fn run(run: &Run, report: &mut Report) {
    if !run.wants("B5") {
        return;
    }
    for workload in WORKLOADS.iter().filter(|it| ["W1", "W2", "W4", "W6"].contains(&it.name)) {
        let about = format!("the cost of 1,000 appends in {}", workload.name);
        let mut table = Table::new("B5", &about, "count");
        for _ in 0..run.rounds {
            let dir = run.scratch();
            let store = (TIDELOG.open)(dir.path(), workload.setup);
            let ((ends, _), counts) = hooks::counted(|| workload.timed(&*store, 0, run.time() / 2));
            let appends = (ends.iter().sum::<u64>() / workload.batch) as f64;
            counts.iter().for_each(|(name, count)| table.add(name, *count as f64 * 1e3 / appends));
        }
        report.add(table);
    }
}
