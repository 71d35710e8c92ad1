//! The sweep of the journal: three logs share it while they roll, are cut, close and open again.

use std::path::Path;
use std::sync::Arc;

use log_segment::sim::SimDisk;
use log_segment::*;

use crate::sweeps::{Context, Sweeper};

const FOLDER: &str = "/family";
const NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Copy, Debug)]
enum Op {
    /// One entry for each of these logs, with one sync if the journal takes them.
    Append(&'static [usize]),
    /// Takes back the last entry, and goes on in a new epoch.
    Cut(usize),
    Tick(usize),
    Close(usize),
}

use Op::*;

/// What a log must hold, and what may follow that.
#[derive(Clone, Default)]
struct Model {
    durable: Vec<Vec<u8>>,
    in_doubt: Option<Vec<u8>>,
}

struct Node {
    disk: SimDisk,
    open: Option<(Family, [Option<Replica>; 3])>,
    models: [Model; 3],
    serial: u8,
    journaled: usize,
}

impl Node {
    fn log(&mut self, index: usize) -> Result<Replica> {
        let (family, logs) = match &mut self.open {
            Some(open) => open,
            // A lap holds two groups of three records.
            none => none.insert((
                Family::hold(Arc::new(self.disk.clone()), Path::new(FOLDER), 8 << 10)?,
                Default::default(),
            )),
        };
        if let Some(log) = &logs[index] {
            return Ok(log.clone());
        }
        let options = Options::new().disk(Arc::new(self.disk.clone())).background(false);
        let options = options.sync_mode(SyncMode::Manual).segment_bytes(6000).in_family(family);
        let log = options.open_replica(family.path(NAMES[index]), LogId(index as u128 + 1))?;
        let found = log.read_encoded(Position::default(), usize::MAX)?;
        let batches = log_core::batches(&found, log.log().id()).map(|it| it.unwrap());
        let values = batches.flat_map(|it| it.entries()).map(|it| it.unwrap().1.value().unwrap());
        let (found, model) = (Vec::from_iter(values.map(<[u8]>::to_vec)), &mut self.models[index]);
        if found.len() > model.durable.len() {
            model.durable.extend(model.in_doubt.clone());
        }
        assert!(
            found == model.durable,
            "{} has {} of {}",
            NAMES[index],
            found.len(),
            model.durable.len()
        );
        assert_eq!(log.position().offset.0, found.len() as u64);
        model.in_doubt = None;
        Ok(logs[index].insert(log).clone())
    }

    fn run(&mut self, op: Op) -> Result<()> {
        match op {
            Append(indexes) => self.append(indexes),
            Cut(index) => {
                let (log, model) = (self.log(index)?, &mut self.models[index]);
                model.in_doubt = model.durable.pop();
                let epoch = log.position().epoch;
                log.cut(Position::new(epoch, Offset(model.durable.len() as u64)))?;
                model.in_doubt = None;
                log.begin_epoch(epoch.next())
            }
            Tick(index) => self.log(index)?.log().maintain(),
            Close(index) => {
                let log = self.log(index)?;
                self.open.as_mut().unwrap().1[index] = None;
                log.log().close()
            }
        }
    }

    fn append(&mut self, indexes: &[usize]) -> Result<()> {
        let (mut staged, mut writes, mut alone) = (Vec::new(), Vec::new(), Vec::new());
        for &index in indexes {
            self.serial += 1;
            let (log, value) = (self.log(index)?, vec![self.serial; 500]);
            self.models[index].in_doubt = Some(value.clone());
            log.log().append(&value)?;
            match log.stage() {
                Some(write) => (staged.push(index), writes.push(write)).0,
                None => alone.push(index),
            }
        }
        let family = &self.open.as_ref().unwrap().0;
        let outcomes = if writes.is_empty() { vec![] } else { family.sync(&writes) };
        for (index, is_durable) in staged.into_iter().zip(outcomes) {
            self.journaled += usize::from(is_durable);
            if is_durable { self.acknowledge(index) } else { alone.push(index) }
        }
        alone
            .into_iter()
            .try_for_each(|index| self.log(index)?.sync().map(|_| self.acknowledge(index)))
    }

    fn acknowledge(&mut self, index: usize) {
        let model = &mut self.models[index];
        model.durable.extend(model.in_doubt.take());
    }

    fn stop(&mut self, stop: fn(&SimDisk)) {
        self.disk.crash_at_call(0);
        self.open = None;
        stop(&self.disk);
    }
}

const ALL: Op = Append(&[0, 1, 2]);
const TWO: Op = Append(&[0, 1]);
const STORY: [Op; 19] = [
    ALL,
    ALL,
    ALL,
    ALL,
    ALL,
    ALL,
    Tick(0),
    Tick(1),
    Tick(2),
    ALL,
    Cut(1),
    ALL,
    ALL,
    Tick(2),
    Close(0),
    ALL,
    ALL,
    ALL,
    ALL,
];
/// Writes over the journal's first half, while the third log stays closed.
const SEQUEL: [Op; 6] = [TWO; 6];

impl Sweeper {
    pub fn journal(&mut self) {
        for call in 0.. {
            let mut is_through = true;
            for variant in 0..6 {
                let _context = Context(format!("a fault at call {call}, variant {variant}"));
                let disk = SimDisk::new(call * 10 + variant);
                disk.skip_syncs_from(self.skipped);
                let (models, open) = Default::default();
                let mut node = Node { disk: disk.clone(), open, models, serial: 0, journaled: 0 };
                (0..3).for_each(|index| drop(node.log(index).unwrap()));
                let start = disk.calls();
                if variant < 5 {
                    disk.crash_at_call(call)
                } else {
                    disk.fail_call(call)
                }
                let told = STORY.into_iter().try_for_each(|op| node.run(op));
                is_through &= disk.calls() <= start + call;
                assert!(told.is_ok() || !is_through);
                assert!(!is_through || node.journaled >= 15, "{} records", node.journaled);
                match variant {
                    0..3 => node.stop(SimDisk::power_cut),
                    3 | 4 => node.stop(SimDisk::kill),
                    // The node goes on, and opens anew whichever log has failed.
                    _ if !is_through => node.open.as_mut().unwrap().1 = Default::default(),
                    _ => node.stop(SimDisk::kill),
                }
                if variant == 0 {
                    // The power fails again, somewhere in the recovery.
                    disk.crash_at_call(call % 60);
                    let _ = node.log(0);
                    node.stop(SimDisk::power_cut);
                }
                if variant >= 2 {
                    SEQUEL.into_iter().for_each(|op| node.run(op).unwrap());
                    node.stop(SimDisk::power_cut);
                }
                for index in 0..3 {
                    assert_eq!(
                        node.log(index).unwrap().scrub(Offset(0), usize::MAX).unwrap(),
                        None
                    );
                    assert_eq!(node.log(index).unwrap().damage(), []);
                }
                self.sites.extend(disk.sync_sites().into_keys());
            }
            if is_through {
                return;
            }
        }
    }
}
