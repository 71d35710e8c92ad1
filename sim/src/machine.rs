//! One simulated machine: a disk that lasts, and a process that comes and goes.

use std::ops::{Index, IndexMut};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use log_replica::protocol::{Config, Protocol, Store};
use log_segment::sim::SimDisk;
use log_segment::{Error, Log};

use crate::app::App;
use crate::check::durable::Held;
use crate::setup::{DIR, Setup};
use crate::world::Input;

pub(crate) struct Process {
    /// Unique in the world, so that nothing meant for an earlier process reaches this one.
    pub serial: u64,
    pub protocol: Protocol,
    pub store: Store,
    pub log: Option<Log>,
    /// Absent until the state has been restored.
    pub app: Option<App>,
    /// After a failed read, when the application tries again.
    pub read_at: Duration,
    pub maintained_at: Duration,
    pub mark: u64,
    pub jobs: usize,
    /// The bytes of the appends that it has yet to answer.
    pub backlog: usize,
    /// When its timer is due, in the world's time.
    pub wake_at: Duration,
    /// The inputs that wait while it is paused.
    pub paused: Option<Vec<Input>>,
    /// The jobs that wait while its disk hangs.
    pub stuck: Vec<Input>,
}

pub(crate) struct Machine {
    pub disk: SimDisk,
    pub address: String,
    /// The id that its node is started with.
    pub id: u64,
    pub process: Option<Process>,
    /// What its disk was last known to hold.
    pub held: Option<Held>,
    /// How far its clock is ahead of the world's.
    pub skew: Duration,
    pub hangs: bool,
    /// How much longer than usual its disk takes.
    pub slowness: Duration,
    /// How much longer a job takes for each sync that it makes.
    pub sync_time: Duration,
    /// Whether its disk has been damaged, filled or made to fail, so that errors are expected.
    pub was_harmed: bool,
    /// Why its node last stopped or would not start.
    pub failure: Option<Error>,
}

impl Machine {
    pub fn new(id: u64, seed: u64) -> Self {
        Self {
            disk: SimDisk::new(seed),
            address: format!("node:{id}"),
            id,
            process: None,
            held: None,
            skew: Duration::from_secs(3600),
            hangs: false,
            slowness: Duration::ZERO,
            sync_time: Duration::ZERO,
            was_harmed: false,
            failure: None,
        }
    }

    pub fn boot(
        &mut self,
        setup: &Setup,
        config: Config,
        serial: u64,
        now: Duration,
    ) -> Result<(), Error> {
        let disk = Arc::new(self.disk.clone());
        let store = Store::open(disk, Path::new(DIR), setup.options(config.id.0), config.id)?;
        let mut protocol = Protocol::new(config, &store, serial, now + self.skew)?;
        protocol.handle_cursors(now + self.skew, None);
        self.process = Some(Process {
            serial,
            protocol,
            store,
            log: None,
            app: None,
            read_at: now,
            maintained_at: now,
            mark: 0,
            jobs: 0,
            backlog: 0,
            wake_at: now,
            paused: None,
            stuck: Vec::new(),
        });
        Ok(())
    }

    pub fn change_address(&mut self) {
        self.address += "+";
    }

    pub fn has_moved(&self) -> bool {
        self.address.ends_with('+')
    }

    /// Brings `held` up to date, and says whether it changed.
    pub fn survey(&mut self) -> bool {
        let Some(process) = &self.process else { return false };
        let Some(replica) = process.store.replica() else { return false };
        let (identity, synced) = (process.store.identity(), replica.synced_position());
        let first_offset = replica.log().first_offset();
        let is_same = |held: &Held| {
            (held.identity, held.synced, held.first_offset) == (identity, synced, first_offset)
        };
        if self.held.as_ref().is_some_and(is_same) {
            return false;
        }
        self.held = Some(Held { identity, synced, first_offset, epochs: replica.epochs() });
        true
    }
}

/// All the machines, numbered from 1.
pub(crate) struct Machines(pub Vec<Machine>);

impl Machines {
    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Machine)> {
        (1..).zip(&self.0)
    }
}

impl Index<u64> for Machines {
    type Output = Machine;

    fn index(&self, node: u64) -> &Machine {
        &self.0[node as usize - 1]
    }
}

impl IndexMut<u64> for Machines {
    fn index_mut(&mut self, node: u64) -> &mut Machine {
        &mut self.0[node as usize - 1]
    }
}
