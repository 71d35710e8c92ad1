//! An empty follower catches up on 2 GB, beside a copy of the same files.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use log_segment::{Batch, Options};

use super::SIZE;
use super::cluster::Cluster;
use super::tidelog::Tidelog;
use crate::data::{Tally, value};
use crate::report::{Report, Table};
use crate::{Run, hooks};

const ENTRIES: u64 = 2_000_000;

pub async fn run(run: &Run, report: &mut Report) {
    let mut cluster = Cluster::<Tidelog>::start(run, &[]);
    let leader = cluster.leader().await;
    let (Tidelog(client), follower) = (cluster.connect(leader).await, (leader + 1) % 3);
    let (mut batch, mut expected) = (Batch::new(), Tally::default());
    for first in (0..ENTRIES).step_by(100) {
        batch.clear();
        for value in (first..first + 100).map(|index| value(0, index, SIZE)) {
            batch.push(value);
            expected.add(value);
        }
        drop(client.submit_batch(&batch).await.unwrap());
    }
    client.sync().await.unwrap();

    let mut table = Table::new("G4", "an empty follower catches up on 2 GB", "MB/s");
    let rate = |start: Instant| ENTRIES as f64 * SIZE as f64 / 1e6 / start.elapsed().as_secs_f64();
    for _ in 0..run.rounds {
        client.wait_healthy().await.unwrap();
        cluster.wipe(follower);
        hooks::settle(&cluster.dir(leader));
        let start = Instant::now();
        cluster.spawn(follower);
        // A node shows its readers only what it has synced.
        let open = || Options::new().read_only(true).open(cluster.dir(follower));
        let copy = loop {
            match open() {
                Ok(copy) if copy.high_watermark().0 == ENTRIES => break copy,
                _ => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        };
        table.add("tidelog", rate(start));
        let mut found = Tally::default();
        copy.read(..).unwrap().for_each(|entry| found.add(entry.unwrap().value().unwrap()));
        assert_eq!(found, expected);

        let target = run.scratch();
        let start = Instant::now();
        copy_segments(&cluster.dir(leader), target.path());
        table.add("disk, copying and syncing", rate(start));
    }
    report.add(table);
}

fn copy_segments(from: &Path, to: &Path) {
    for segment in Options::new().read_only(true).open(from).unwrap().stats().unwrap().segments {
        std::fs::copy(from.join(&segment.file), to.join(&segment.file)).unwrap();
        File::open(to.join(&segment.file)).unwrap().sync_data().unwrap();
    }
}
