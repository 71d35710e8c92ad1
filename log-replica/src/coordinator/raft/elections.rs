//! Decides when this node calls an election in raft.
//!
//! openraft has one setting both for how long a leader may be silent and for how long a vote may
//! take. The first must be short. The second must cover two syncs on a slow disk, or no election
//! would ever finish. So openraft's own timer is set long, and this calls the elections in its
//! place.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use openraft::Raft;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Types;
use super::journal::Journal;
use super::machine::Machine;

pub(super) struct Elections {
    identity: u64,
    raft: Raft<Types, Machine>,
    journal: Journal,
    heartbeat: Duration,
    /// When a leader or a candidate was last heard.
    heard_at: Mutex<Instant>,
    campaigning: tokio::sync::Mutex<()>,
    is_retired: AtomicBool,
}

impl Elections {
    pub fn new(
        identity: u64,
        raft: Raft<Types, Machine>,
        journal: Journal,
        heartbeat: Duration,
    ) -> Self {
        let (heard_at, (campaigning, is_retired)) = (Instant::now().into(), Default::default());
        Self { identity, raft, journal, heartbeat, heard_at, campaigning, is_retired }
    }

    pub fn on_heard(&self) {
        *self.heard_at.lock() = Instant::now();
    }

    /// Calls no election from now on.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
        self.raft.runtime_config().elect(false);
    }

    fn leader(&self) -> Option<u64> {
        self.raft.server_metrics().borrow_watched().current_leader
    }

    /// Resolves once raft has a leader, and not this one.
    async fn replaced(&self, dead: Option<u64>) {
        let mut metrics = self.raft.server_metrics();
        while self.leader().is_none_or(|leader| Some(leader) == dead) {
            if metrics.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Campaigns whenever the leader has been silent for too long. Never returns.
    pub async fn run(&self) {
        loop {
            sleep(self.heartbeat.mul_f32(0.5 + fastrand::f32())).await;
            if self.raft.is_leader() {
                self.on_heard();
            }
            // A leader sends nothing while it syncs, and its disk is likely to be like this one.
            let leader = self.leader();
            let beats = if leader.is_some() { 7 } else { 3 };
            let patience = self.heartbeat * beats + self.journal.write_time() * 3;
            if self.heard_at.lock().elapsed() > patience {
                self.campaign(leader).await;
                self.on_heard();
            }
        }
    }

    /// Tries a few times to replace `dead`, if that still leads, or to fill the vacancy.
    ///
    /// A wrong suspicion does no harm: the pre-vote fails unless a majority shares it, and no read
    /// relies on the lease that is given up here.
    pub async fn campaign(&self, dead: Option<u64>) {
        let _alone = self.campaigning.lock().await;
        let began = Instant::now();
        for pause in [20, 40, 80, 160, 320] {
            // A leader that was only slow may be back. One that has just died was heard a moment
            // ago.
            let is_back = *self.heard_at.lock() > began + self.heartbeat && self.leader() == dead;
            if self.is_retired.load(Ordering::Relaxed)
                || is_back
                || self.leader().is_some_and(|leader| Some(leader) != dead)
            {
                return;
            }
            // A transfer to another node only ends this one's lease on its leader.
            let vote = self.raft.metrics().borrow_watched().vote;
            let transfer = TransferLeaderRequest::new(vote, !self.identity, None);
            let _ = self.raft.handle_transfer_leader(transfer).await;
            let _ = self.raft.trigger().elect(true).await;
            let wait = async {
                sleep(Duration::from_millis(fastrand::u64(pause..2 * pause))).await;
                // A vote was synced here, and is being synced elsewhere. Trying again would end it.
                while self.journal.idle_time() < self.journal.write_time() * 3 {
                    sleep(Duration::from_millis(pause)).await;
                }
            };
            tokio::select! {
                () = self.replaced(dead) => {}
                () = wait => {}
            }
        }
    }
}
