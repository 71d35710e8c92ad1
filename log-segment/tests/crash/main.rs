//! Crashes, kills and failed calls against a plain model of the log.

mod journal;
mod model;
mod sweeps;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::OnceLock;

use log_segment::{Compression, ErrorKind};
use model::Cursors;
use sweeps::{Context, Site, Sweeper};
use world::{Op, Stop, World};

struct Sweep {
    run: fn(&mut Sweeper),
    /// The places that sync during it, known once it has passed.
    sites: OnceLock<Vec<Site>>,
}

impl Sweep {
    fn pass(&self) -> &[Site] {
        self.sites.get_or_init(|| {
            let mut sweeper = Sweeper::default();
            (self.run)(&mut sweeper);
            sweeper.sites.into_iter().collect()
        })
    }

    fn fails_without(&self, site: Site) -> bool {
        let mut sweeper = Sweeper { skipped: Some(site), ..Sweeper::default() };
        catch_unwind(AssertUnwindSafe(|| (self.run)(&mut sweeper))).is_err()
    }
}

macro_rules! sweeps {
    ($($test:ident: $sweep:ident,)*) => {
        static SWEEPS: [(&str, Sweep); [$(stringify!($sweep)),*].len()] =
            [$((stringify!($sweep), Sweep { run: Sweeper::$sweep, sites: OnceLock::new() })),*];
        $(
            #[test]
            fn $test() {
                SWEEPS.iter().find(|(name, _)| *name == stringify!($sweep)).unwrap().1.pass();
            }
        )*
    };
}

sweeps! {
    damage_is_no_torn_write_once_the_marks_are_synced: marks,
    a_crash_while_a_log_is_made_leaves_none_or_an_empty_one: creation,
    a_crash_during_an_append_keeps_every_acknowledged_batch_and_no_partial_one: append,
    a_crash_during_a_commit_leaves_the_cursor_old_or_new: cursors,
    a_crash_during_a_checkpoint_leaves_the_old_or_the_new: checkpoint,
    a_crash_while_the_manifest_is_rewritten_loses_no_edit: manifest_rewrite,
    a_crash_during_a_roll_loses_nothing: roll,
    a_crash_during_salvage_keeps_the_original_bytes: repair_with_loss,
    a_crash_while_a_damaged_checkpoint_is_given_up_keeps_its_bytes: repair_of_a_checkpoint,
    a_crash_during_a_trim_leaves_one_contiguous_log: trim,
    a_crash_while_a_file_is_written_over_brings_no_old_entry_back: reuse,
    a_crash_during_a_truncation_leaves_no_old_suffix_behind_new_entries: truncate,
    a_crash_during_compaction_brings_no_deleted_key_back: compaction,
    a_crash_while_a_log_goes_to_format_2_loses_nothing: first_compression,
    a_crash_while_packing_leaves_the_segment_or_its_pack_and_no_orphan: packing,
    a_crash_while_packs_are_cut_trimmed_or_compacted_leaves_one_contiguous_log: cleaning_of_packs,
    a_crash_during_the_repair_of_a_pack_leaves_it_to_be_done_again: repair_of_a_pack,
    a_crash_during_recovery_loses_nothing: recovery,
    a_crash_during_a_repair_leaves_it_to_be_done_again: repair_from_a_copy,
    a_crash_while_the_manifest_is_rebuilt_leaves_it_to_be_done_again: repair_of_the_manifest,
    a_crash_during_a_backup_leaves_it_to_be_continued: backup,
    a_crash_while_a_log_of_a_family_is_removed_leaves_its_last_file_or_none: removal,
    a_crash_while_logs_share_a_journal_loses_nothing_and_undoes_no_cut: journal,
}

/// How many times the source under `dir` syncs a file or a directory, above the disk trait.
fn syncs_in_source(dir: &Path) -> usize {
    let count = |path: std::path::PathBuf| {
        if path.is_dir() {
            return if path.ends_with("sim") || path.ends_with("disk") {
                0
            } else {
                syncs_in_source(&path)
            };
        }
        let text = std::fs::read_to_string(path).unwrap();
        let receivers = ["file", "dir", "parent", "copy"];
        let is_disk = |before: &str| receivers.iter().any(|name| before.trim_end().ends_with(name));
        text.match_indices(".sync()").filter(|(at, _)| is_disk(&text[..*at])).count()
    };
    std::fs::read_dir(dir).unwrap().map(|entry| count(entry.unwrap().path())).sum()
}

#[test]
fn leaving_out_any_one_sync_makes_a_sweep_fail() {
    let mut caught_by = BTreeMap::new();
    for (name, sweep) in &SWEEPS {
        for &site in sweep.pass() {
            let known = caught_by.entry(site).or_insert(None);
            if known.is_none() && sweep.fails_without(site) {
                *known = Some(name);
            }
        }
    }
    let report: Vec<_> = caught_by.iter().map(|(site, name)| format!("{site}: {name:?}")).collect();
    println!("{} syncs:\n{}", report.len(), report.join("\n"));
    assert!(caught_by.values().all(Option::is_some), "{report:#?}");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(caught_by.len(), syncs_in_source(&source), "a sync that no sweep reaches");
}

fn random_op(rng: &mut fastrand::Rng) -> Op {
    let name = Cursors::NAMES[rng.usize(..2)];
    match rng.u8(..40) {
        0..=14 => Op::Append(rng.usize(1..5), 300),
        15 => Op::Append(1, 25_000),
        16..=20 => Op::AppendOnce,
        21..=23 => Op::Truncate(rng.u64(40..=100)),
        24..=25 => Op::Trim(rng.u64(..=100)),
        26..=27 => Op::Retain(rng.u64(..8000)),
        28 => Op::Restart(rng.u64(..40) << rng.choice([0, 33]).unwrap()),
        29..=30 => Op::Checkpoint(rng.u64(..=100), rng.usize(..600)),
        31..=32 => Op::Compact,
        33..=35 => Op::Commit(name, rng.u64(..=100)),
        36 => Op::Delete(name),
        37..=38 => Op::Maintain,
        _ => Op::Close,
    }
}

fn random_op_with_packs(rng: &mut fastrand::Rng) -> Op {
    let codecs = [Compression::None, Compression::Lz4, Compression::Zstd];
    match rng.u8(..12) {
        0 => Op::Compress(rng.choice(codecs).unwrap()),
        1 => Op::Pack,
        2 => Op::Append(2, 3000),
        _ => random_op(rng),
    }
}

#[test]
fn any_mix_of_operations_faults_and_crashes_matches_the_model() {
    check_mixes_of(random_op);
}

#[test]
fn any_such_mix_with_compression_and_packs_matches_the_model() {
    check_mixes_of(random_op_with_packs);
}

/// `TIDELOG_CRASH_SEEDS` sets how many seeds run.
fn check_mixes_of(random_op: fn(&mut fastrand::Rng) -> Op) {
    let seeds = std::env::var("TIDELOG_CRASH_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut world = World::new(seed);
        let mut context = Context(format!("seed {seed}:"));
        for _ in 0..60 {
            let (op, fault, call) =
                (random_op(&mut world.rng), world.rng.u8(..12), world.rng.u64(..60));
            let call = call >> world.rng.u8(..4);
            let used: u64 = world.disk.files().iter().map(|(_, size)| size).sum();
            match fault {
                0 | 1 => world.disk.crash_at_call(call),
                2 => world.disk.fail_call(call),
                3 => world.disk.fail_next_sync(),
                4 => world.disk.set_capacity(Some(used + call * 20)),
                5 => world.disk.set_capacity(None),
                _ => {}
            }
            context.0 += &format!("\n{op:?} with fault {fault} at {call}");
            let outcome = world.run(op);
            context.0 +=
                &outcome.as_ref().map_or_else(|error| format!(": {error}"), |()| String::new());
            let kind = outcome.err().map(|error| error.kind());
            let expected = [ErrorKind::Io, ErrorKind::OutcomeUnknown, ErrorKind::Full];
            assert!(kind.is_none_or(|kind| expected.contains(&kind)));
            if kind.is_some_and(|kind| kind != ErrorKind::Full) || world.rng.u8(..10) == 0 {
                let stop = world.rng.choice([Stop::Kill, Stop::PowerCut, Stop::Close]).unwrap();
                context.0 += &format!("\n{stop:?}");
                world.stop(stop);
                if world.rng.u8(..4) == 0 {
                    world.peek();
                }
            }
        }
        world.survives();
    }
}
