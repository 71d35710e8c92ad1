//! Requests and their answers, and the producers that pipeline and retry as a real client does.

use std::collections::VecDeque;
use std::time::Duration;

use log_core::Producer;
use log_replica::protocol::{Ack, Refusal, Reply, Request, RequestId};
use log_segment::ErrorKind;

use crate::check::{self, atomic, durable, once, stable};
use crate::ledger::{BatchId, Item, KEYS, Written};
use crate::world::{Answer, Event, Input, World};

/// The producers' place in the network, which is never cut off.
const CLIENTS: u64 = u64::MAX;
const WINDOW: usize = 4;
const PATIENCE: Duration = Duration::from_millis(600);

/// A request that has been made.
pub(crate) struct Asked {
    batch: Option<(BatchId, Ack)>,
    /// The size of an append that is sure to add to the log if it is taken.
    pub bytes: usize,
    /// For a linearizable read, how many entries had been seen when it was asked.
    seen: Option<u64>,
    pub answer: Option<Answer>,
}

struct Writer {
    target: u64,
    next: Producer,
    /// The unacknowledged batches, each with its attempt if one is under way.
    window: VecDeque<(BatchId, Option<(RequestId, Duration)>)>,
}

#[derive(Default)]
pub(crate) struct Clients {
    writers: Vec<Writer>,
    /// The longest rest between two turns of the producers.
    pace: Duration,
    pub are_writing: bool,
}

impl Clients {
    pub fn are_done(&self) -> bool {
        self.writers.iter().all(|writer| writer.window.is_empty())
    }
}

impl World {
    fn register(&mut self, request: &Request, batch: Option<(BatchId, Ack)>) -> RequestId {
        let id = RequestId(self.asked.len() as u64);
        let seen = matches!(request, Request::ConfirmMark).then(|| self.ledger.end());
        let mut bytes = 0;
        if let (Request::Append { batch: encoded, .. }, Some((batch, ack))) = (request, batch) {
            let written = &mut self.ledger.batches[batch.0];
            let is_new = written.producer.is_none() && written.if_next_offset.is_none();
            written.open_attempts += 1;
            self.tally.add("compressed batches", u64::from(encoded.format() == 2));
            self.largest_batch = self.largest_batch.max(encoded.bytes());
            bytes = if is_new && ack == Ack::Committed { encoded.bytes() } else { 0 };
        }
        self.asked.push(Asked { batch, bytes, seen, answer: None });
        id
    }

    /// Gives a node a request, at once. For appends there is [`World::append`].
    pub fn request(&mut self, node: u64, request: Request) -> RequestId {
        let id = self.register(&request, None);
        self.give(node, Input::Request(id, request));
        id
    }

    /// Makes a batch, to be appended any number of times if it has a producer.
    pub fn batch(
        &mut self,
        items: &[Item],
        producer: Option<Producer>,
        if_next_offset: Option<u64>,
    ) -> BatchId {
        let (items, seen) = (items.to_vec(), self.ledger.end());
        self.ledger.add(Written { items, producer, if_next_offset, seen, ..Written::default() })
    }

    /// Gives a node a batch to append, at once.
    pub fn append(&mut self, node: u64, batch: BatchId, ack: Ack, pipelined: bool) -> RequestId {
        let request = Request::Append { batch: self.ledger.encode(batch), ack, pipelined };
        let id = self.register(&request, Some((batch, ack)));
        self.give(node, Input::Request(id, request));
        id
    }

    /// The answer to a request, if the node has given it.
    pub fn answer(&self, id: RequestId) -> Option<&Answer> {
        self.asked[id.0 as usize].answer.as_ref()
    }

    /// Checks an answer as the node gives it.
    pub(crate) fn on_reply(&mut self, node: u64, id: RequestId, answer: Answer) {
        self.trace(format_args!("{node} answers {id:?}: {answer:?}"));
        let asked = self.asked.get_mut(id.0 as usize).expect("Once: an answer to no request");
        assert!(asked.answer.is_none(), "Once: node {node} answered {id:?} twice");
        asked.answer = Some(answer.clone());
        match (&answer, asked.batch, asked.seen) {
            (Ok(Reply::Appended { offsets, .. }), Some((batch, Ack::Committed)), _) => {
                let offsets = offsets.start.0..offsets.end.0;
                let entries = self.ledger.batches[batch.0].items.len();
                atomic::whole_batch_is_acknowledged(entries, &offsets);
                durable::acknowledgement_is_committed(offsets.end, self.committed);
                check::place(&mut self.ledger, batch, offsets.start);
            }
            (Err(Refusal::Error(error)), Some(_), _)
                if error.kind() == ErrorKind::OutcomeUnknown =>
            {
                self.tally.add("appends with an unknown outcome", 1);
            }
            (Err(_), Some((batch, _)), _) => {
                self.ledger.batches[batch.0].open_attempts -= 1;
                once::refusal_is_true(&self.ledger, batch);
            }
            (Ok(Reply::Mark(mark)), _, Some(seen)) => {
                stable::confirmed_mark_is_current(node, seen, mark.0);
                self.tally.add("linearizable reads", 1);
            }
            _ => {}
        }
        if self.clients.writers.iter().any(|writer| writer.awaits(id).is_some()) {
            self.transmit((node, CLIENTS), Event::Answer(id, answer));
        }
    }

    /// Starts producers that append random batches, resting for up to `pace` between turns.
    pub fn start_producers(&mut self, count: usize, pace: Duration) {
        let writer = |id| {
            let next = Producer { id: id as u64, sequence: 0 };
            Writer { target: 1, next, window: VecDeque::new() }
        };
        self.clients =
            Clients { writers: (0..count).map(writer).collect(), pace, are_writing: true };
        self.schedule(self.now, Event::Clients);
    }

    pub(crate) fn random_items(&mut self) -> Vec<Item> {
        let (rng, compresses) = (&mut self.rng, self.setup.compresses);
        let item = |_| match rng.u8(..8) {
            2 if compresses => Item::Text(rng.usize(1000..1500)),
            0 => Item::Plain(rng.usize(..600)),
            1 | 2 => Item::Plain(rng.usize(..30)),
            3 => Item::Delete(rng.u8(..KEYS as u8)),
            _ => Item::Put(rng.u8(..KEYS as u8)),
        };
        (0..1 + self.ledger.batches.len() % 3).map(item).collect()
    }

    pub(crate) fn move_clients(&mut self) {
        for index in 0..self.clients.writers.len() {
            let room = WINDOW - self.clients.writers[index].window.len();
            let wanted = [0, 1, 1, 1, 2, WINDOW][self.rng.usize(..6)];
            for _ in 0..wanted.min(room) * usize::from(self.clients.are_writing) {
                let producer = self.clients.writers[index].next;
                let items = self.random_items();
                let batch = self.batch(&items, Some(producer), None);
                let writer = &mut self.clients.writers[index];
                writer.next.sequence += 1;
                writer.window.push_back((batch, None));
            }
            self.send_window(index);
        }
        if self.clients.are_writing || !self.clients.are_done() {
            let rest = self.clients.pace.mul_f64(self.rng.f64());
            self.schedule(self.now + rest, Event::Clients);
        }
    }

    fn send_window(&mut self, index: usize) {
        let (now, nodes) = (self.now, self.machines.count());
        let writer = &mut self.clients.writers[index];
        if writer.window.iter().any(|(_, sent)| sent.is_some_and(|(_, at)| now - at > PATIENCE)) {
            writer.window.iter_mut().for_each(|(_, sent)| *sent = None);
            writer.target = self.rng.u64(1..=nodes);
        }
        // A connection to a machine without a process is refused at once.
        if self.machines[writer.target].process.is_none() {
            writer.window.iter_mut().for_each(|(_, sent)| *sent = None);
            let running = self.machines.iter().filter(|(_, m)| m.process.is_some());
            let running: Vec<_> = running.map(|(node, _)| node).collect();
            writer.target = self.rng.choice(running).unwrap_or(1);
        }
        let target = writer.target;
        for place in 0..writer.window.len() {
            let (batch, None) = self.clients.writers[index].window[place] else { continue };
            let (ack, pipelined) = (Ack::Committed, place > 0);
            let request = Request::Append { batch: self.ledger.encode(batch), ack, pipelined };
            let id = self.register(&request, Some((batch, ack)));
            self.clients.writers[index].window[place].1 = Some((id, now));
            self.deliver(CLIENTS, target, Input::Request(id, request));
        }
    }

    pub(crate) fn on_answer(&mut self, id: RequestId, answer: Answer) {
        let mut writers = self.clients.writers.iter_mut();
        let Some((place, writer)) = writers.find_map(|w| Some((w.awaits(id)?, w))) else { return };
        match answer {
            // A later batch is stored only behind the earlier ones, but each is still owed its
            // own offsets. So the window moves only from its front.
            Ok(_) if place == 0 => drop(writer.window.pop_front()),
            Ok(_) => writer.window[place].1 = None,
            Err(Refusal::NotLeader { leader, .. }) => {
                writer.window[place].1 = None;
                let other = self.rng.u64(1..=self.machines.count());
                writer.target = leader.map_or(other, |(id, _)| id.0);
            }
            // A replica that dropped entries while they were damaged cannot know their producers.
            Err(Refusal::Error(error))
                if error.kind() == ErrorKind::ProducerExpired && self.has_lost_data =>
            {
                writer.window.clear();
                writer.next = Producer { id: writer.next.id + 100, sequence: 0 };
            }
            Err(Refusal::Error(error)) => {
                let retriable =
                    [ErrorKind::Unavailable, ErrorKind::OutcomeUnknown, ErrorKind::Full];
                assert!(retriable.contains(&error.kind()), "Once: a retry was refused: {error}");
                writer.window[place].1 = None;
            }
            Err(refusal) => panic!("Once: no client knows what to do at {refusal:?}"),
        }
    }
}

impl Writer {
    fn awaits(&self, id: RequestId) -> Option<usize> {
        self.window.iter().position(|(_, sent)| sent.is_some_and(|(sent, _)| sent == id))
    }
}
