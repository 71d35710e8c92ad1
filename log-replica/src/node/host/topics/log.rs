//! One partition, for the code that serves any log.

use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Offset, Position};
use log_segment::{Error, ErrorKind, Result};

use super::driver::Driver;
use crate::api::groups::Span;
use crate::api::{Failure, unexpected};
use crate::node::Leadership;
use crate::node::hosted::{Asker, Bounds, Hosted, Visit, Visitor};
use crate::node::partition::cursors::Moves;
use crate::node::records::Records;
use crate::protocol::{Reply, Request};
use crate::runtime::unblock;
use crate::topics::{Key, LogKey, Machine, View};

/// Of all partitions together. Every node keeps their names in memory.
const MAX_CURSORS: usize = 1_000_000;

pub(super) struct TopicLog {
    pub driver: Arc<Driver>,
    pub key: LogKey,
}

pub(super) fn not_here() -> Error {
    Error::new(ErrorKind::Unavailable, "the node has no working replica of the partition")
}

impl Hosted for TopicLog {
    fn leadership(&self) -> Leadership {
        let (id, View { leader, epoch, .. }) = self.driver.look(|it| (it.id(), it.view(self.key)));
        Leadership { leader, epoch, is_leader: leader == Some(id) }
    }

    fn bounds(&self) -> Result<Bounds> {
        let View { served, first_offset, mark, .. } = self.driver.look(|it| it.view(self.key));
        Ok(Bounds { log: served.ok_or_else(not_here)?, first_offset, mark })
    }

    async fn await_mark(&self, offset: Offset, limit: Duration) {
        let has_reached = |machine: &Machine| {
            let view = machine.view(self.key);
            (view.mark >= offset || view.served.is_none()).then_some(())
        };
        self.driver.await_log(self.key, limit, has_reached).await;
    }

    async fn visit<T: 'static>(&self, work: Visitor<T>) -> Result<Visit<T>> {
        let turn = self.driver.turn_to_read(self.key).await;
        let visit = self.visit_slowly(work)?;
        Ok(Box::new(move || (visit(), turn).0))
    }

    fn visit_slowly<T: 'static>(&self, work: Visitor<T>) -> Result<Visit<T>> {
        self.bounds()?;
        let (driver, key) = (self.driver.clone(), self.key);
        let store = driver.tell(|machine, now| machine.store(now, key)).ok_or_else(not_here)?;
        Ok(Box::new(move || {
            let opened = store.pin();
            let result = opened.as_ref().map_err(Error::clone).and_then(|it| work(it.log()));
            let kind = result.as_ref().err().map(Error::kind);
            // It may have waited for so long that the log was parked, and must be again.
            driver.tell(|machine, now| {
                machine.store(now, key);
                if opened.is_err() || matches!(kind, Some(ErrorKind::Damaged | ErrorKind::Io)) {
                    machine.handle_read_error(now, key);
                }
            });
            // Another replica may do better.
            opened.map_err(|error| Error::new(ErrorKind::Unavailable, error)).and(result)
        }))
    }

    fn submit(&self, epoch: Option<Epoch>, request: Request, asker: Asker) {
        self.driver.submit(self.key, epoch, request, asker);
    }

    fn records(&self) -> &Records {
        &self.driver.records
    }

    async fn cursor_prefix(&self) -> Result<String> {
        Ok(self.driver.name(&Key::Cursor(self.key, String::new())))
    }

    fn cursor_moves(&self) -> &Moves {
        self.driver.cursor_moves(self.key)
    }

    async fn check_room_for_cursor(&self) -> Result<()> {
        if self.driver.look(|machine| machine.catalog().cursors.len()) < MAX_CURSORS {
            return Ok(());
        }
        let message = format!("the topics have at most {MAX_CURSORS} cursors in all: delete some");
        Err(Error::new(ErrorKind::TooLarge, message))
    }

    async fn least_of_groups(&self) -> Result<Option<Offset>> {
        super::holds::least(self).await
    }

    fn on_least_cursor(&self, least: Option<Offset>) {
        self.driver.tell(|machine, now| machine.handle_cleaning(now, self.key, least, None));
    }

    fn other_addresses(&self) -> Vec<String> {
        self.addresses(false)
    }
}

impl TopicLog {
    /// It waits for a trim that is being decided on. So a group that was changed before this call
    /// holds all from the answer's start on.
    pub async fn span(&self, asked: Epoch) -> Result<Span, Failure> {
        let (no_trim_begins, epoch) = (self.cursor_moves().read().await, self.leadership().epoch);
        let confirmed = self.ask_in(Some(epoch), Request::ConfirmStart);
        drop(no_trim_begins);
        let Reply::Mark(start) = confirmed.await? else { return Err(unexpected().into()) };
        let mark = self.bounds()?.mark;
        let end = if asked < epoch { self.end_of_epoch(asked).await? } else { None };
        Ok(Span { epoch, start, mark, end_of_epoch: end.map_or(mark, |end| end.min(mark)) })
    }

    /// Where the first later epoch starts in this node's replica.
    pub async fn end_of_epoch(&self, epoch: Epoch) -> Result<Option<Offset>> {
        Ok(self.epochs().await?.into_iter().find(|it| it.epoch > epoch).map(|it| it.offset))
    }

    /// Where each epoch starts in this node's replica, oldest first.
    pub async fn epochs(&self) -> Result<Vec<Position>> {
        let _turn = self.driver.turn_to_read(self.key).await;
        let store = self.driver.tell(|it, now| it.store(now, self.key)).ok_or_else(not_here)?;
        unblock(move || Ok(store.pin()?.epochs())).await
    }

    /// Where its members are.
    pub fn addresses(&self, with_own: bool) -> Vec<String> {
        self.driver.look(|machine| {
            let members = machine.record(self.key).into_iter().flat_map(|it| it.members.keys());
            let members = members.filter(|&&id| with_own || id != machine.id());
            members.filter_map(|&id| Some(self.driver.address(id)?.to_string())).collect()
        })
    }
}
