//! Answers clients. Appends go to the protocol in the order of their arrival; everything else
//! runs beside them, with its disk work off the event loop.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use log_core::{Batch, Epoch, Limits, Offset};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Log, Result, Retention, Source};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::shared::{Asker, Event, Shared};
use super::{cleaning, coordination, cursors};
use crate::api::{
    Answer, CHUNK_BYTES, Chunk, Failure, LONG_POLL, Request, Response, View, unexpected,
};
use crate::net::frame::INLINE_BYTES;
use crate::net::service::{self, Responder};
use crate::net::tls::Right;
use crate::net::{Stream, address};
use crate::protocol;
use crate::runtime::unblock;

/// How long a leader's status waits for the members' settings. A client gives it a second in all.
const SETTINGS_PATIENCE: Duration = Duration::from_millis(500);

pub(super) async fn serve(shared: &Arc<Shared>, stream: Stream, right: Right) -> io::Result<()> {
    let mut calls = JoinSet::new();
    let handle = |request: Request, mut responder: Responder<Answer>| {
        let shared = shared.clone();
        let Request::Append { batch, ack, pipelined } = request else {
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                let answer = answer(&shared, request, right, &mut responder).await;
                responder.send(answer);
            });
            return None;
        };
        let limits = shared.config.limits;
        let submit = move |unpacked: Result<Batch>| match unpacked {
            Ok(batch) => {
                let request = protocol::Request::Append { batch, ack, pipelined };
                shared.tell(Event::Request(request, Asker::Append(responder, Instant::now())));
            }
            Err(error) => responder.send(Err(error.into())),
        };
        if batch.len() > INLINE_BYTES {
            return Some(unblock(move || unpack(&limits, &batch)).map(submit).boxed());
        }
        submit(unpack(&limits, &batch));
        None
    };
    service::serve(stream, &shared.budgets, handle).await
}

fn unpack(limits: &Limits, bytes: &[u8]) -> Result<Batch> {
    let batch = Batch::from_wire(bytes)
        .map_err(|cause| Error::new(ErrorKind::InvalidInput, format!("cannot append: {cause}")))?;
    batch.check(limits)?;
    Ok(batch)
}

async fn on_log<T: Send + 'static>(
    shared: &Shared,
    work: impl FnOnce(&Log) -> Result<T> + Send + 'static,
) -> Result<T> {
    let log = shared.served_log()?;
    // The call keeps its turn until it has ended, also if the client leaves meanwhile.
    let turn = shared.disk_calls.take(1).await;
    unblock(move || (work(&log), turn).0).await
}

async fn answer(
    shared: &Shared,
    request: Request,
    right: Right,
    responder: &mut Responder<Answer>,
) -> Answer {
    if request.needs_admin() {
        right.require(Right::Admin, "changing the group or trimming its log")?;
    }
    if let Request::Read { mark, .. } = request {
        let mut marks = shared.mark.subscribe();
        let _ = timeout(LONG_POLL, marks.wait_for(|now| *now >= mark)).await;
    }
    if request.has_bulky_answer() {
        responder.make_room().await;
    }
    let capped = |max_bytes: u32| max_bytes.clamp(1, CHUNK_BYTES) as usize;
    let command = async |request| shared.ask(request).await.map(|_| Response::Done);
    Ok(match request {
        Request::Append { .. } => return Err(unexpected().into()),
        Request::Locate { leading } => Response::View(locate(shared, leading).await),
        Request::Read { from, max_bytes, .. } => {
            read(shared, responder, from, capped(max_bytes)).await?
        }
        Request::ConfirmMark => Response::Offset(confirm_mark(shared).await?),
        Request::OffsetAt(time) => {
            Response::Offset(on_log(shared, move |log| log.offset_at(time)).await?)
        }
        Request::LastSequence(producer) => Response::Number(last_sequence(shared, producer).await?),
        Request::Stats => Response::Stats(Box::new(on_log(shared, |log| log.stats()).await?)),
        Request::Status => status(shared).await?,
        Request::Describe => {
            // Cursors first: none may be past the mark that is described.
            let cursors = cursors::list(shared).await?;
            let summary = on_log(shared, |log| log.describe()).await?;
            Response::Bytes(summary.with_cursors(cursors).to_bytes().into())
        }
        Request::ReadForRepair { from, max_bytes } => {
            let read = |most| on_log(shared, move |log| log.read_for_repair(from, most));
            Response::Bytes(responder.fill(capped(max_bytes), read).await?)
        }
        Request::ReadCheckpoint { offset, position, max_bytes } => {
            let read =
                |most| on_log(shared, move |log| log.read_checkpoint(offset, position, most));
            Response::Bytes(responder.fill(capped(max_bytes), read).await?)
        }
        Request::Cursor(name) => {
            Response::Number(cursors::read(shared, &name).await?.map(u64::from))
        }
        Request::Cursors => Response::Cursors(cursors::list(shared).await?),
        Request::MoveCursor { name, expected, to } => {
            if let Some(to) = to.filter(|to| *to > *shared.mark.borrow()) {
                let mark = confirm_mark(shared).await?;
                if to > mark {
                    let message = format!("offset {to} is past the high-water mark, {mark}");
                    return Err(Error::new(ErrorKind::InvalidInput, message).into());
                }
            }
            cursors::change(shared, &name, expected, to).await?;
            Response::Done
        }
        Request::Trim(before) => command(protocol::Request::Trim { before }).await?,
        Request::Retain { max_bytes, max_age, drop_applied, pass_cursors } => {
            let mut retention =
                Retention::new().drop_applied(drop_applied).pass_cursors(pass_cursors);
            (retention.max_bytes, retention.max_age) = (max_bytes, max_age);
            cleaning::retain(shared, vec![retention]).await?;
            Response::Done
        }
        Request::AddMember(id, address) => {
            address::host(&address)?;
            command(protocol::Request::AddMember { id, address }).await?
        }
        Request::MoveMember(id, address) => {
            address::host(&address)?;
            command(protocol::Request::MoveMember { id, address }).await?
        }
        Request::RemoveMember(id) => {
            command(protocol::Request::RemoveMember { id }).await?;
            // Stopping the node while raft still counts on it could cost raft its quorum.
            while coordination::problem(shared).is_some() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Response::Done
        }
        Request::TransferLeader(to) => command(protocol::Request::TransferLeader { to }).await?,
    })
}

async fn locate(shared: &Shared, leading: Option<Epoch>) -> View {
    if let Some(least) = leading {
        let mut views = shared.view.subscribe();
        let _ = timeout(LONG_POLL, views.wait_for(|view| view.leads && view.epoch >= least)).await;
    }
    View { mark: *shared.mark.borrow(), ..shared.view.borrow().clone() }
}

/// A leader speaks for the cluster, so it first confirms what it knows of the other members.
async fn status(shared: &Shared) -> Answer {
    if shared.leadership.borrow().is_leader {
        let settings = timeout(SETTINGS_PATIENCE, shared.settings.exchange(shared));
        tokio::join!(shared.ask(protocol::Request::RollCall), settings).0?;
    }
    let mut status = shared.status().await?;
    status.clock = Some(OsDisk.now());
    let settings = || shared.settings.problem().filter(|_| status.ready);
    let problem = coordination::problem(shared).or_else(settings);
    Ok(Response::Status(Box::new(status), problem))
}

async fn read(
    shared: &Shared,
    responder: &mut Responder<Answer>,
    from: Option<Offset>,
    max_bytes: usize,
) -> Answer {
    let (log, has_leader) = (shared.served_log()?, shared.view.borrow().has_leader);
    let mut asked = from;
    loop {
        let (mark, first_offset) = (log.high_watermark(), log.first_offset());
        let start = *asked.get_or_insert(first_offset);
        let batches = match start {
            _ if start < first_offset => Err(Error::gone(start, first_offset)),
            _ if start >= mark => Ok(Bytes::new()),
            _ => {
                let read = |most| on_log(shared, move |log| log.read_batches(start, most));
                responder.fill(max_bytes, read).await
            }
        };
        match batches.map_err(|error| (error.first_offset(), error)) {
            Ok(batches) => {
                return Ok(Response::Chunk(Chunk {
                    log: log.id(),
                    from: start,
                    batches,
                    mark,
                    has_leader,
                }));
            }
            // The start moved while it was being read.
            Err((Some(_), _)) if from.is_none() => asked = None,
            Err((Some(first_offset), _)) => {
                return Err(Failure::Gone { asked: start, first_offset });
            }
            Err((None, error)) => return Err(error.into()),
        }
    }
}

async fn confirm_mark(shared: &Shared) -> Result<Offset, Failure> {
    shared.ask_offset(protocol::Request::ConfirmMark).await
}

/// The table of producers also holds batches that could still be lost, so the answer waits until
/// all that it could speak of is committed.
async fn last_sequence(shared: &Shared, producer: u64) -> Result<Option<u64>, Failure> {
    let (log, leadership) = (shared.log()?, *shared.leadership.borrow());
    confirm_mark(shared).await?;
    let (sequence, end) = (log.last_sequence(producer)?, log.next_offset());
    let mut marks = shared.mark.subscribe();
    let _ = timeout(LONG_POLL, marks.wait_for(|mark| *mark >= end)).await;
    match confirm_mark(shared).await? >= end && *shared.leadership.borrow() == leadership {
        true => Ok(sequence),
        false => Err(Failure::NotLeader),
    }
}
