//! Carries the queue's batches to the leader: pipelined, in order, and each stored once.
//!
//! Batches are numbered under a random producer id, so a repeat returns the first offsets. A
//! number is given to other entries only if every attempt under it was refused. Otherwise the
//! client takes a new id.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use log_core::{Batch, Compression, Producer};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, PRODUCER_WINDOW, Result};
use tokio::time::{Instant, Interval, MissedTickBehavior, sleep, timeout_at};

use super::pool::{Lane, NodeLink};
use super::queue::{MERGED_BYTES, SendQueue, Submission};
use super::route::{KnownLeader, OVERDUE, RETRY_PAUSE, Route};
use super::scope::Envelope;
use crate::api::{Answer, ClientRequest, Failure, Response, unexpected};
use crate::net::link;
use crate::protocol::Ack;

/// With this many batches in flight, a small one waits and grows instead.
const SMALL_BATCHES: usize = 3;
/// A connection that answers nothing for this long is made anew.
const SILENCE: Duration = Duration::from_secs(20);
/// A silent leader is asked this often whether it is there. It may only be waiting for a quorum.
const PING: Duration = Duration::from_secs(5);

pub(super) struct AppendSender {
    route: Arc<Route>,
    queue: Arc<SendQueue>,
    /// Sent and not yet acknowledged, oldest first.
    flights: VecDeque<Submission>,
    /// The number for the next batch.
    next: Producer,
    /// Whether a batch of this producer was acknowledged by a leader alone, and so may be lost.
    weakly_acknowledged: bool,
    /// When this connection last moved part of a large message. Timeouts count from then.
    moved_at: Option<Instant>,
    /// The same, as of the last acknowledgement. Progress that ends in a failure earns no time, or
    /// a batch that is always refused would be sent for ever.
    moved_before_ack: Option<Instant>,
    clock: Interval,
}

/// One connection to one leader.
struct Round {
    link: NodeLink,
    envelope: Envelope,
    /// For each flight: its answer, and whether it was in doubt before this attempt.
    answers: VecDeque<(link::PendingAnswer<Answer>, bool)>,
    waiting_since: Instant,
    pinged_at: Instant,
}

fn new_producer() -> Producer {
    Producer { id: OsDisk.random(), sequence: 0 }
}

impl AppendSender {
    pub async fn run(route: Arc<Route>, queue: Arc<SendQueue>) {
        let mut clock = tokio::time::interval(Duration::from_millis(25));
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (flights, next) = (VecDeque::new(), new_producer());
        let mut this = Self {
            route,
            queue,
            flights,
            next,
            weakly_acknowledged: false,
            moved_at: None,
            moved_before_ack: None,
            clock,
        };
        loop {
            while this.is_idle() {
                this.queue.arrived.notified().await;
            }
            match this.connect().await {
                Some(Ok((leader, link))) => {
                    this.deliver(&leader, link).await;
                    this.moved_at = this.moved_before_ack;
                    this.expire();
                }
                Some(Err(error)) => this.fail_all(&error),
                None => {}
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.flights.is_empty() && self.queue.is_empty()
    }

    fn renew_producer(&mut self) {
        (self.next, self.weakly_acknowledged) = (new_producer(), false);
    }

    /// `None` if every append has run out of time meanwhile.
    async fn connect(&mut self) -> Option<Result<(KnownLeader, (NodeLink, Envelope))>> {
        let route = self.route.clone();
        let mut connected = pin!(async {
            loop {
                let leader = route.leader().await?;
                let replaced = async {
                    sleep(OVERDUE).await;
                    route.superseded(leader.epoch).await;
                };
                tokio::select! {
                    link = route.link(&leader.endpoint, Lane::Appends) => match link {
                        Ok(link) => return Ok((leader.clone(), link)),
                        Err(error) => route.note(&leader.endpoint.address, error),
                    },
                    () = replaced => continue,
                }
                route.forget(&leader);
                sleep(RETRY_PAUSE).await;
            }
        });
        while !self.is_idle() {
            tokio::select! {
                biased;
                _ = self.clock.tick() => drop(self.expire()),
                connected = &mut connected => return Some(connected),
            }
        }
        None
    }

    /// Sends and settles batches until this leader or this connection fails.
    async fn deliver(&mut self, leader: &KnownLeader, (link, envelope): (NodeLink, Envelope)) {
        let (route, queue) = (self.route.clone(), self.queue.clone());
        let now = Instant::now();
        let mut round =
            Round { link, envelope, answers: VecDeque::new(), waiting_since: now, pinged_at: now };
        let mut replaced: Option<Pin<Box<dyn Future<Output = ()> + Send + '_>>> = None;
        while round.link.is_open() || !round.answers.is_empty() {
            self.send_more(&mut round);
            let busy = !self.is_idle();
            let oldest = OptionFuture::from(round.answers.front_mut().map(|(answer, _)| answer));
            tokio::select! {
                biased;
                Some(answer) = oldest => {
                    (round.waiting_since, replaced) = (Instant::now(), None);
                    if matches!(answer, Ok(Err(Failure::NotLeader))) {
                        route.pool.redial(&leader.endpoint, Lane::Appends);
                    }
                    if let Err(error) = self.settle_oldest(answer, &mut round) {
                        return self.recover(leader, error, round).await;
                    }
                    self.moved_before_ack = self.moved_at;
                }
                _ = self.clock.tick(), if busy => {
                    let waited = round.waiting_since.elapsed();
                    let silence = waited.min(round.link.silence());
                    self.moved_at = self.moved_at.max(round.link.moved_at().filter(|at| *at > now));
                    if self.expire() || silence > SILENCE {
                        route.hang_up(&leader.endpoint, Lane::Appends);
                        break;
                    }
                    if silence.min(round.pinged_at.elapsed()) > PING {
                        round.pinged_at = Instant::now();
                        drop(round.link.call(envelope.around(ClientRequest::Locate { leading: None })));
                    }
                    if waited > OVERDUE && replaced.is_none() {
                        replaced = Some(Box::pin(route.superseded(leader.epoch)));
                    }
                }
                () = queue.arrived.notified() => {}
                Some(()) = OptionFuture::from(replaced.as_mut()) => {
                    return route.hang_up(&leader.endpoint, Lane::Appends);
                }
                () = round.link.closed(), if !busy => break,
            }
        }
        route.forget(leader);
    }

    /// Repeats the flights that this round has not sent, then fills the window from the queue.
    fn send_more(&mut self, round: &mut Round) {
        if round.answers.is_empty() {
            round.waiting_since = Instant::now();
        }
        while round.link.is_open() {
            let index = round.answers.len();
            if index == self.flights.len() {
                let Some(mut submission) = self.queue.pop_if(|next| self.may_follow(next)) else {
                    return;
                };
                self.compress(&mut submission.batch);
                if !submission.foreign {
                    submission.batch.set_producer(self.next);
                    submission.batch.set_seen(self.route.mark());
                    self.next.sequence += 1;
                }
                self.flights.push_back(submission);
            }
            let id = |flight: &Submission| flight.batch.producer().map(|producer| producer.id);
            let pipelined = self.flights.range(..index).any(|f| id(f) == id(&self.flights[index]));
            let flight = &mut self.flights[index];
            let mut batch = Vec::new();
            flight.batch.to_wire(&mut batch);
            let request = ClientRequest::Append { batch: batch.into(), ack: flight.ack, pipelined };
            let doubted = std::mem::replace(&mut flight.in_doubt, true);
            round.answers.push_back((round.link.call(round.envelope.around(request)), doubted));
        }
    }

    /// Compresses what the queue has merged. A larger batch had its chance before it was queued.
    fn compress(&self, batch: &mut Batch) {
        let codec = self.route.scope.compression(self.queue.compression);
        if codec != Compression::None
            && batch.bytes() <= MERGED_BYTES
            && let Ok(Some(compressed)) = batch.compressed(codec, &self.route.limits())
        {
            *batch = compressed;
        }
    }

    fn may_follow(&self, next: &Submission) -> bool {
        let Some(last) = self.flights.back() else { return true };
        let growing = next.takes_more && next.batch.bytes() < MERGED_BYTES / 2;
        let window = if growing { SMALL_BATCHES } else { PRODUCER_WINDOW };
        // A condition may fail without its followers failing, so nothing is sent behind one. And
        // only batches of one producer are kept in order by the leader.
        let id = |of: &Submission| of.batch.producer().filter(|_| of.foreign).map(|by| by.id);
        self.flights.len() < window
            && (id(last) == id(next) || !self.queue.stop_on_error)
            && last.batch.if_next_offset().is_none()
            && last.foreign == next.foreign
    }

    /// On an error the oldest flight stays, and knows whether it is in doubt.
    fn settle_oldest(&mut self, answer: Result<Answer>, round: &mut Round) -> Result<()> {
        let doubted = round.answers.pop_front().is_some_and(|(_, doubted)| doubted);
        let offsets = match answer?.map_err(Error::from) {
            Ok(Response::Appended(offsets)) => offsets,
            Ok(_) => return Err(unexpected()),
            Err(error) => {
                self.flights[0].in_doubt = doubted || error.kind() == ErrorKind::OutcomeUnknown;
                return Err(error);
            }
        };
        let Some(flight) = self.flights.pop_front() else { return Ok(()) };
        match flight.ack {
            Ack::Committed => self.route.raise_mark(offsets.end),
            Ack::Leader => self.weakly_acknowledged = true,
        }
        if offsets.end - offsets.start == flight.batch.len() as u64 {
            flight.outcome.settle(Ok(offsets.start));
        } else {
            let message = "this producer has used that sequence number for another batch";
            self.queue.fail(&flight, Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }

    /// Decides what becomes of every flight after the oldest was answered with `error`.
    async fn recover(&mut self, leader: &KnownLeader, error: Error, round: Round) {
        // Those behind it are usually refused in the same instant, which clears them of doubt.
        let deadline = Instant::now() + OVERDUE;
        for (flight, (answer, doubted)) in self.flights.iter_mut().skip(1).zip(round.answers) {
            if let Ok(Ok(Err(failure))) = timeout_at(deadline, answer).await {
                flight.in_doubt =
                    doubted || Error::from(failure).kind() == ErrorKind::OutcomeUnknown;
            }
        }
        let oldest = &self.flights[0];
        let (ours, sure) = (!oldest.foreign, !oldest.in_doubt);
        let unmet = error.kind() == ErrorKind::Conflict && oldest.batch.if_next_offset().is_some();
        let passing = matches!(
            error.kind(),
            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown | ErrorKind::Full
        );
        // The log has forgotten this producer, or has lost batches that only a leader held.
        let stale_number = ours
            && match error.kind() {
                ErrorKind::ProducerExpired => sure,
                ErrorKind::Conflict => !unmet && (sure || self.weakly_acknowledged),
                _ => false,
            };
        if passing || stale_number {
            self.route.note(&leader.endpoint.address, error);
            self.route.forget(leader);
            if stale_number {
                self.take_back_all()
            } else {
                self.take_back_refused()
            }
            return sleep(RETRY_PAUSE).await;
        }
        // Only these two are judged by the log, which an earlier attempt would be in.
        let is_verdict = matches!(error.kind(), ErrorKind::Conflict | ErrorKind::ProducerExpired);
        if !sure && !unmet && (ours || !is_verdict) {
            return self.abandon_flights(&error);
        }
        self.queue.fail(oldest, error);
        let reusable =
            self.flights.iter().all(|flight| !flight.in_doubt) && !self.weakly_acknowledged;
        let number = self.flights.pop_front().and_then(|failed| failed.batch.producer());
        if ours {
            // None of the others can be stored without the one before it.
            self.take_back_all();
            self.next = number.filter(|_| reusable).unwrap_or(self.next);
        } else {
            self.take_back_refused();
        }
    }

    /// Returns the newest flights to the queue, as far as they are surely not stored.
    fn take_back_refused(&mut self) {
        while self.flights.back().is_some_and(|flight| !flight.in_doubt) {
            let Some(flight) = self.flights.pop_back() else { break };
            if let Some(number) = flight.batch.producer().filter(|_| !flight.foreign) {
                self.next = number;
            }
            self.queue.put_back(flight);
        }
    }

    fn take_back_all(&mut self) {
        self.flights.drain(..).rev().for_each(|flight| self.queue.put_back(flight));
        self.renew_producer();
    }

    fn abandon_flights(&mut self, cause: &Error) {
        let message = format!("the append may or may not have been stored: {cause}");
        for flight in self.flights.drain(..) {
            self.queue.fail(&flight, Error::new(ErrorKind::OutcomeUnknown, &message));
        }
        self.renew_producer();
    }

    fn fail_all(&mut self, error: &Error) {
        self.abandon_flights(error);
        for submission in self.queue.remove(|_| true) {
            self.queue.fail(&submission, error.clone());
        }
    }

    /// Fails what has run out of time. A flight goes on while a later one needs it; returns
    /// whether all were given up.
    fn expire(&mut self) -> bool {
        let now = Instant::now();
        let is_late = |it: &Submission| {
            it.deadline <= now && self.moved_at.is_none_or(|at| now - at >= it.timeout)
        };
        for flight in self.flights.iter().filter(|f| is_late(f) && !f.outcome.is_settled()) {
            self.queue.fail(flight, self.route.timed_out(flight.timeout, true));
        }
        for unsent in self.queue.remove(is_late) {
            self.queue.fail(&unsent, self.route.timed_out(unsent.timeout, false));
        }
        let abandoned =
            !self.flights.is_empty() && self.flights.iter().all(|f| f.outcome.is_settled());
        if abandoned {
            self.flights.clear();
            self.renew_producer();
        }
        abandoned
    }
}
