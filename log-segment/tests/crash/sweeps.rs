//! Each sweep injects a fault at every disk call of one operation in turn.

use std::panic::Location;
use std::path::Path;
use std::sync::Arc;

use log_segment::disk::{Access, Disk};
use log_segment::sim::SimDisk;
use log_segment::*;

use crate::model::State;
use crate::world::Op::*;
use crate::world::{DIR, Op, Stop, World, options};

pub type Site = &'static Location<'static>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// The power fails at the call.
    PowerCut,
    /// The process dies at the call. The next one reads the log, and then the power fails.
    KillThenRead,
    /// The process dies at the call. The next one does the same again, and then the power fails.
    KillThenRetry,
    /// The process dies at the call. A reader without the lock looks, and then the power fails.
    KillThenPeek,
    /// The call alone fails. The log is reopened and read, and then the power fails.
    Error,
}

const FAULTS: [Fault; 7] = {
    use Fault::*;
    [PowerCut, PowerCut, PowerCut, KillThenRead, KillThenRetry, KillThenPeek, Error]
};

/// Runs the sweeps, perhaps with the syncs from one place in the source left out.
#[derive(Default)]
pub struct Sweeper {
    pub skipped: Option<Site>,
    pub sites: std::collections::BTreeSet<Site>,
}

impl Sweeper {
    fn world(&self, setup: &[Op]) -> World {
        let mut world = World::new(1);
        world.disk.skip_syncs_from(self.skipped);
        setup.iter().for_each(|&op| world.run(op).unwrap());
        world.stop(Stop::Close);
        world
    }

    /// Calls `run` on a copy of `base` with each fault at each call, until it gets through.
    /// It arms the fault when it is ready.
    fn each_call(&mut self, base: &World, run: impl Fn(&mut World, &dyn Fn(&SimDisk), Fault)) {
        for call in 0.. {
            let was_reached = std::cell::Cell::new(false);
            for (variant, fault) in (0..).zip(FAULTS) {
                let mut world = base.fork();
                let armed_at = std::cell::Cell::new(0);
                let arm = |disk: &SimDisk| match armed_at.replace(disk.calls() + 1) {
                    0 if fault == Fault::Error => disk.fail_call(call),
                    0 => disk.crash_at_call(call),
                    // The second time, it learns whether the fault was reached.
                    start => {
                        was_reached.set(was_reached.get() || disk.calls() >= start + call);
                        disk.reseed(call * 100 + variant);
                    }
                };
                let _context = Context(format!("{fault:?} at call {call}, variant {variant}"));
                run(&mut world, &arm, fault);
                self.sites.extend(world.disk.sync_sites().into_keys());
            }
            if !was_reached.get() {
                return;
            }
        }
    }

    fn sweep_from(&mut self, base: &World, opens_first: bool, ops: &[Op]) {
        self.each_call(base, |world, arm, fault| {
            if opens_first {
                world.open().unwrap();
            }
            arm(&world.disk);
            let done = world.open().and_then(|_| ops.iter().try_for_each(|&op| world.run(op)));
            arm(&world.disk);
            if let Err(error) = done {
                assert_ne!(error.kind(), ErrorKind::Damaged, "{error}");
            }
            match fault {
                Fault::PowerCut => {}
                Fault::KillThenPeek => {
                    world.stop(Stop::Kill);
                    world.peek();
                }
                _ => {
                    world.stop(if fault == Fault::Error { Stop::Close } else { Stop::Kill });
                    world.open().unwrap();
                    if fault == Fault::KillThenRetry {
                        ops.iter().for_each(|&op| world.run(op).unwrap());
                    }
                }
            }
            world.survives();
        });
    }

    fn sweep(&mut self, setup: &[Op], ops: &[Op]) {
        self.sweep_from(&self.world(setup), true, ops);
    }

    pub fn removal(&mut self) {
        const LAST: &str = "deleted";
        let (folder, log) = (Path::new("/family"), Path::new("/family/log"));
        let base = SimDisk::new(1);
        for dir in [folder, log, &log.join("cursors")] {
            base.create_dir(dir).unwrap();
            base.sync_dir(dir.parent().unwrap()).unwrap();
        }
        for name in ["manifest", "cursors/a", LAST] {
            base.open(&log.join(name), Access::Create).unwrap().sync().unwrap();
            base.sync_dir(log.join(name).parent().unwrap()).unwrap();
        }
        for (call, seed) in (0..40).flat_map(|call| (0..12).map(move |seed| (call, seed))) {
            let _context = Context(format!("a crash at call {call}, with seed {seed}"));
            let disk = base.snapshot();
            disk.reseed(seed);
            disk.skip_syncs_from(self.skipped);
            let hold = || Family::hold(Arc::new(disk.clone()), folder, 0);
            disk.crash_at_call(call);
            let mut is_gone = hold().and_then(|family| family.remove("log", LAST)).is_ok();
            assert!(is_gone || call < 39, "the sweep ends before the removal does");
            if seed % 2 == 0 {
                // The next process tells others that the log is gone, if it finds none.
                disk.kill();
                is_gone = !hold().unwrap().list().unwrap().contains(&"log".to_owned());
            }
            self.sites.extend(disk.sync_sites().into_keys().filter(|it| it.file() != file!()));
            disk.power_cut();
            if let Ok(left) = disk.list(log) {
                assert!(!is_gone, "the log is back, with {left:?}");
                assert!(left.is_empty() || left.contains(&LAST.to_owned()), "{left:?}");
            }
        }
    }

    pub fn creation(&mut self) {
        self.sweep_from(&self.world(&[]), false, &[Append(1, 20)]);
    }

    pub fn append(&mut self) {
        self.sweep(&[Append(1, 20)], &[Append(3, 200), AppendOnce, Close]);
        self.sweep(&[], &[Append(1, 30_000), Close]);
    }

    pub fn roll(&mut self) {
        self.sweep(&[AppendOnce, Append(3, 200)], &[Append(6, 400), AppendOnce]);
    }

    pub fn manifest_rewrite(&mut self) {
        let mut setup = vec![Append(4, 20)];
        // Stop just short of the edit that makes the manifest due for a rewrite.
        let size = |setup: &[Op]| size_of_file(&self.world(setup).disk, "manifest");
        while size(&[&setup[..], &[Checkpoint(0, 1)]].concat()) > size(&setup) {
            setup.push(Checkpoint(0, 1));
        }
        self.sweep(&setup, &[Checkpoint(100, 1), Trim(50)]);
    }

    pub fn truncate(&mut self) {
        let setup = [Append(12, 300), Commit("mailer", 90), Checkpoint(10, 9)];
        for at in [33, 96] {
            self.sweep(&setup, &[Truncate(at), Append(1, 20)]);
        }
        self.sweep(&[Append(9, 300)], &[Truncate(0)]);
        self.sweep(&setup, &[Restart(3)]);
    }

    pub fn trim(&mut self) {
        self.sweep(&[Append(14, 300)], &[Trim(30), Retain(2500), Trim(100)]);
    }

    pub fn reuse(&mut self) {
        // With a compaction due, the spare would go again at once.
        let base = self.world(&[Append(40, 300), Compact, Append(4, 300)]);
        let ops = [Maintain, Append(6, 400)];
        let mut trial = base.fork();
        let spares = ops.map(|op| {
            trial.run(op).unwrap();
            trial.disk.files().iter().filter(|(path, _)| path.ends_with("segment.spare")).count()
        });
        assert_eq!(spares, [1, 0]);
        self.sweep_from(&base, true, &ops);
    }

    pub fn checkpoint(&mut self) {
        self.sweep(&[Append(3, 50), Checkpoint(20, 5)], &[Checkpoint(50, 0), Checkpoint(100, 900)]);
    }

    pub fn cursors(&mut self) {
        self.sweep(&[Append(3, 50)], &[Commit("mailer", 50)]);
        self.sweep(
            &[Append(3, 50), Commit("mailer", 20)],
            &[Commit("mailer", 100), Delete("mailer")],
        );
    }

    pub fn compaction(&mut self) {
        self.sweep(&[Append(7, 150), AppendOnce, Append(5, 150)], &[Compact]);
    }

    pub fn first_compression(&mut self) {
        let ops = [Compress(Compression::Lz4), Append(2, 3000), AppendOnce];
        self.sweep(&[Append(2, 100)], &ops);
    }

    /// Also that the files which a crash leaves behind are collected, and no others.
    pub fn packing(&mut self) {
        let base = self.world(&[Append(6, 300), AppendOnce, Checkpoint(50, 9), Trim(10)]);
        self.sweep_from(&base, true, &[Pack, AppendOnce]);
        let pack = |disk: &SimDisk| options(disk).open(DIR)?.pack();
        self.sweep_job(&base, pack, |world| {
            let segments = world.open().unwrap().stats().unwrap().segments;
            let listed: Vec<_> = segments.into_iter().map(|segment| segment.file).collect();
            let mut files = world.disk.list(DIR.as_ref()).unwrap();
            files.retain(|name| name.ends_with(".log") || name.ends_with(".pack"));
            files.sort();
            assert_eq!(files, listed);
            assert!(files.len() > 2 && files.iter().rev().skip(1).all(|it| it.ends_with(".pack")));
        });
    }

    pub fn cleaning_of_packs(&mut self) {
        let setup = [Compress(Compression::Zstd), Append(3, 3000), Append(5, 150), Pack];
        self.sweep(&setup, &[Truncate(40), Append(1, 20), Trim(50)]);
        self.sweep(&setup, &[Compact]);
    }

    pub fn repair_of_a_pack(&mut self) {
        let mut world = self.world(&[Append(6, 300), Pack]);
        let log = world.open().unwrap();
        backup(&log, "/copy", &options(&world.disk)).unwrap();
        let pack = log.stats().unwrap().segments.remove(0);
        drop(log);
        world.stop(Stop::Close);
        world.disk.flip_bit(format!("{DIR}/{}", pack.file), pack.bytes * 4);
        self.sweep_job(&world, mend_from_the_copy, World::survives);
    }

    /// Recovery, after a crash at each call of an append that rolls.
    pub fn recovery(&mut self) {
        let base = self.world(&[Append(4, 200)]);
        for (call, stop) in (0..).zip([Stop::Kill, Stop::PowerCut].into_iter().cycle()) {
            let mut crashed = base.fork();
            crashed.open().unwrap();
            crashed.disk.crash_at_call(call);
            let got_through = crashed.run(Append(2, 500)).is_ok();
            crashed.stop(stop);
            self.each_call(&crashed, |world, arm, fault| {
                arm(&world.disk);
                world.log = options(&world.disk).open(DIR).ok();
                arm(&world.disk);
                if fault != Fault::PowerCut {
                    world.stop(Stop::Kill);
                    world.open().unwrap();
                }
                world.survives();
            });
            if got_through {
                return;
            }
        }
    }

    /// Within a second of an append, and on closing, the marks are made durable: from then on
    /// damage to that append is not taken for a torn write.
    pub fn marks(&mut self) {
        for (seed, last) in (0..8).zip([Close, Maintain].into_iter().cycle()) {
            let mut world = self.world(&[]);
            world.run(AppendOnce).unwrap();
            let segment = world.open().unwrap().stats().unwrap().segments.remove(0);
            world.run(last).unwrap();
            world.disk.reseed(seed);
            world.stop(Stop::PowerCut);
            world.disk.flip_bit(format!("{DIR}/{}", segment.file), segment.bytes * 8 - 1);
            assert_eq!(world.open().unwrap_err().kind(), ErrorKind::Damaged);
            self.sites.extend(world.disk.sync_sites().into_keys());
        }
    }

    /// A log with a backup in `/copy`, and then one bit flipped in its second segment.
    fn damaged(&self) -> (World, String) {
        let mut world = self.world(&[Append(10, 300)]);
        let log = world.open().unwrap();
        backup(&log, "/copy", &options(&world.disk)).unwrap();
        let segment = log.stats().unwrap().segments.remove(1);
        drop(log);
        world.stop(Stop::Close);
        world.disk.flip_bit(format!("{DIR}/{}", segment.file), segment.bytes * 8 - 1);
        (world, segment.file)
    }

    /// Sweeps a job that is run again if it fails, and then checks what a power cut leaves.
    fn sweep_job<T>(
        &mut self,
        base: &World,
        job: impl Fn(&SimDisk) -> Result<T>,
        check: impl Fn(&mut World),
    ) {
        self.each_call(base, |world, arm, fault| {
            arm(&world.disk);
            let outcome = job(&world.disk);
            arm(&world.disk);
            world.stop(if fault == Fault::PowerCut { Stop::PowerCut } else { Stop::Kill });
            if outcome.is_err() {
                job(&world.disk).unwrap();
            }
            world.stop(Stop::PowerCut);
            check(world);
        });
    }

    pub fn repair_from_a_copy(&mut self) {
        self.sweep_job(&self.damaged().0, mend_from_the_copy, World::survives);
    }

    /// The bytes of the damaged file `name` must be kept aside. `lose` tells the model the loss.
    fn sweep_salvage(&mut self, base: &World, name: &str, lose: impl Fn(&mut World)) {
        let original = contents(&base.disk, name);
        self.sweep_job(
            base,
            |disk| repair(DIR, None, true, &options(disk)),
            |world| {
                let names = world.disk.list(DIR.as_ref()).unwrap();
                let mut copies =
                    names.iter().filter(|copy| copy.starts_with(&format!("{name}.damaged")));
                assert!(copies.any(|copy| contents(&world.disk, copy) == original));
                lose(world);
                world.survives();
            },
        );
    }

    pub fn repair_with_loss(&mut self) {
        let (base, name) = self.damaged();
        self.sweep_salvage(&base, &name, |world| {
            let seen = State::of(&options(&world.disk).open(DIR).unwrap()).unwrap();
            assert_eq!(seen.entries.len() + 1, world.state.entries.len());
            world.state.entries.retain(|at, _| seen.entries.contains_key(at));
        });
    }

    pub fn repair_of_a_checkpoint(&mut self) {
        let base = self.world(&[Append(2, 20), Checkpoint(100, 50)]);
        let names = base.disk.list(DIR.as_ref()).unwrap();
        let name = names.iter().find(|name| name.ends_with(".checkpoint")).unwrap();
        base.disk.flip_bit(format!("{DIR}/{name}"), 600);
        self.sweep_salvage(&base, name, |world| world.state.checkpoint = None);
    }

    pub fn repair_of_the_manifest(&mut self) {
        let base = self.world(&[Append(8, 300)]);
        base.disk.flip_bit(format!("{DIR}/manifest"), 3);
        self.sweep_salvage(&base, "manifest", |_| {});
    }

    pub fn backup(&mut self) {
        let base =
            self.world(&[Append(6, 300), Checkpoint(50, 20), Commit("mailer", 70), Trim(20)]);
        let copy = |disk: &SimDisk| {
            backup(&options(disk).read_only(true).open(DIR)?, "/copy", &options(disk))
        };
        self.sweep_job(&base, copy, |world| {
            world.check(&options(&world.disk).open("/copy").unwrap()).unwrap();
        });
    }
}

fn mend_from_the_copy(disk: &SimDisk) -> Result<Repaired> {
    let copy = options(disk).read_only(true).open("/copy")?;
    repair(DIR, Some(&copy), false, &options(disk))
}

fn size_of_file(disk: &SimDisk, name: &str) -> u64 {
    contents(disk, name).len() as u64
}

fn contents(disk: &SimDisk, name: &str) -> Vec<u8> {
    let file = disk.open(format!("{DIR}/{name}").as_ref(), Access::Read).unwrap();
    let mut bytes = vec![0; file.size().unwrap() as usize];
    file.read_at(0, &mut bytes).unwrap();
    bytes
}

/// Says which case was running when a check fails.
pub struct Context(pub String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("while running: {}", self.0);
        }
    }
}
