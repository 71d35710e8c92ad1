//! Answers clients. Appends go to the protocol in the order of their arrival; everything else
//! runs beside them, with its disk work off the event loop.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use log_core::{Batch, Epoch, FormatError, Limits, Offset};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Error, ErrorKind, Log, Result, Retention, Source};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::{Host, raft, topics};
use crate::api::{
    Answer, CHUNK_BYTES, Chunk, ClientRequest, Failure, LONG_POLL, NodeInfo, Response, unexpected,
};
use crate::net::frame::INLINE_BYTES;
use crate::net::handshake::Wire;
use crate::net::service::{self, Responder};
use crate::net::tls::{Access, Right};
use crate::net::{Stream, address};
use crate::node::Leadership;
use crate::node::hosted::{Asker, Bounds, Hosted};
use crate::node::partition::{cleaning, cursors};
use crate::protocol::{self, Ack, Reply};
use crate::runtime::unblock;

pub(in crate::node) async fn serve(
    host: &Arc<Host>,
    stream: Stream,
    wire: Wire,
    access: Access,
) -> io::Result<()> {
    let (mut calls, access) = (JoinSet::new(), Arc::new(access));
    if wire == Wire::Topics {
        return topics::requests::serve(host, stream, access).await;
    }
    let handle = |request: ClientRequest, mut responder: Responder<Answer>| match request {
        ClientRequest::Append { batch, ack, pipelined } if !access.is_limited() => {
            append(host, host.default_log.clone(), (batch, ack, pipelined), responder)
        }
        request => {
            let (host, access) = (host.clone(), access.clone());
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                let answer = answer(&host, request, &access, &mut responder).await;
                responder.send(answer);
            });
            None
        }
    };
    service::serve(stream, &host.budgets, handle).await
}

/// Gives an append to the protocol. Work that it returns must end before the next request is read.
pub(super) fn append(
    host: &Host,
    log: Arc<impl Hosted + Send + 'static>,
    (batch, ack, pipelined): (Bytes, Ack, bool),
    responder: Responder<Answer>,
) -> Option<BoxFuture<'static, ()>> {
    let (limits, asker) = (host.config.limits, acknowledge(host, responder));
    let submit = move |unpacked: Result<Batch>| match unpacked {
        Ok(batch) => log.submit(None, protocol::Request::Append { batch, ack, pipelined }, asker),
        Err(error) => asker(Err(protocol::Refusal::Error(error))),
    };
    if Batch::wire_work(&batch) > INLINE_BYTES {
        // A small request can inflate to the limit of a batch, so only a few do that at once.
        let turn = host.inflations.clone();
        let unpacked = async move {
            let turn = turn.take(1).await;
            unblock(move || (unpack(&limits, &batch), turn).0).await
        };
        return Some(unpacked.map(submit).boxed());
    }
    submit(unpack(&limits, &batch));
    None
}

/// Answers an append straight onto its connection.
fn acknowledge(host: &Host, responder: Responder<Answer>) -> Asker {
    let (since, commit_seconds) = (Instant::now(), host.measures.commit_seconds.clone());
    Box::new(move |result| {
        responder.send(match result {
            Ok(Reply::Appended { offsets, .. }) => {
                commit_seconds.observe(since.elapsed().as_secs_f64());
                Ok(Response::Appended(offsets))
            }
            Ok(_) => Err(unexpected().into()),
            Err(refusal) => Err(refusal.into()),
        });
    })
}

fn unpack(limits: &Limits, bytes: &[u8]) -> Result<Batch> {
    let batch = Batch::from_wire_within(bytes, limits).map_err(|cause| match cause {
        FormatError::TooLarge(too_large) => too_large.into(),
        _ => Error::new(ErrorKind::InvalidInput, format!("cannot append: {cause}")),
    })?;
    batch.check(limits)?;
    Ok(batch)
}

pub(super) async fn on_log<T: Send + 'static>(
    host: &Host,
    log: &impl Hosted,
    work: impl FnOnce(&Log) -> Result<T> + Send + 'static,
) -> Result<T> {
    host.disk.call_for_client(log.visit(Box::new(work)).await?).await
}

/// As [`on_log`], for work that reads from `from` on, and so may need the bucket.
pub(super) async fn on_entries<T: Send + 'static>(
    host: &Host,
    log: &impl Hosted,
    from: Offset,
    work: impl Fn(&Log) -> Result<T> + Clone + Send + 'static,
) -> Result<T> {
    let on_disk = work.clone();
    let unless_evicted = move |log: &Log| {
        (from.max(log.first_offset()) >= log.local_offset()).then(|| on_disk(log)).transpose()
    };
    match on_log(host, log, unless_evicted).await? {
        Some(done) => Ok(done),
        None => host.disk.call_bucket_for_client(log.visit_slowly(Box::new(work))?).await,
    }
}

/// Answers a request about the default log, or about the members.
async fn answer(
    host: &Host,
    request: ClientRequest,
    access: &Access,
    responder: &mut Responder<Answer>,
) -> Answer {
    if request.needs_admin() {
        access.require_unlimited(Right::Admin, "changing the cluster or trimming its log")?;
    } else if !matches!(request, ClientRequest::Locate { .. }) {
        access.require_unlimited(Right::Client, "using the default log")?;
    }
    let log = &*host.default_log;
    let command = async |request| log.ask(request).await.map(|_| Response::Done);
    Ok(match request {
        ClientRequest::Locate { leading } => Response::NodeInfo(locate(host, leading).await),
        ClientRequest::Status => status(host).await?,
        ClientRequest::AddMember(id, address) => {
            address::host(&address)?;
            topics::members::keep(host, id, &address).await?;
            command(protocol::Request::AddMember { id, address }).await?
        }
        ClientRequest::MoveMember(id, address) => {
            address::host(&address)?;
            match topics::members::move_node(host, id, &address).await? {
                true => Response::Done,
                false => command(protocol::Request::MoveMember { id, address }).await?,
            }
        }
        ClientRequest::RemoveMember(id) => {
            topics::members::drain(host, id).await?;
            command(protocol::Request::RemoveMember { id }).await?;
            // Stopping the node while raft still counts on it could cost raft its quorum.
            while raft::problem(host).is_some() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Response::Done
        }
        ClientRequest::TransferLeader(to) => {
            command(protocol::Request::TransferLeader { to }).await?
        }
        request => answer_for(host, log, request, responder).await?,
    })
}

/// Answers what is asked alike of every log.
pub(super) async fn answer_for(
    host: &Host,
    log: &impl Hosted,
    request: ClientRequest,
    responder: &mut Responder<Answer>,
) -> Answer {
    if let ClientRequest::Read { mark, .. } = request {
        log.await_mark(mark, LONG_POLL).await;
    }
    if request.has_bulky_answer() {
        responder.make_room().await;
    }
    let capped = |max_bytes: u32| max_bytes.clamp(1, CHUNK_BYTES) as usize;
    Ok(match request {
        ClientRequest::Read { from, max_bytes, .. } => {
            read(host, log, responder, from, capped(max_bytes)).await?
        }
        ClientRequest::ConfirmMark => {
            Response::Offset(log.ask_offset(protocol::Request::ConfirmMark).await?)
        }
        ClientRequest::OffsetAt(time) => Response::Offset(
            on_entries(host, log, Offset(0), move |log| log.offset_at(time)).await?,
        ),
        ClientRequest::LastSequence(producer) => {
            Response::Number(last_sequence(host, log, producer).await?)
        }
        ClientRequest::Stats => {
            Response::Stats(Box::new(on_log(host, log, |log| log.stats()).await?))
        }
        ClientRequest::Describe => {
            // Cursors first: none may be past the mark that is described.
            let cursors = cursors::list(log).await?;
            let summary = on_log(host, log, |log| log.describe()).await?;
            Response::Bytes(summary.with_cursors(cursors).to_bytes().into())
        }
        ClientRequest::ReadForRepair { from, max_bytes } => {
            let read = |most| on_log(host, log, move |log| log.read_for_repair(from, most));
            Response::Bytes(responder.fill(capped(max_bytes), read).await?)
        }
        ClientRequest::ReadCheckpoint { offset, position, max_bytes } => {
            let read =
                |most| on_log(host, log, move |log| log.read_checkpoint(offset, position, most));
            Response::Bytes(responder.fill(capped(max_bytes), read).await?)
        }
        ClientRequest::Cursor(name) => {
            Response::Number(cursors::read(log, &name).await?.map(u64::from))
        }
        ClientRequest::Cursors => Response::Cursors(cursors::list(log).await?),
        ClientRequest::MoveCursor { name, expected, to } => {
            cursors::change(log, &name, expected, to).await?;
            Response::Done
        }
        ClientRequest::Trim(before) => {
            log.ask(protocol::Request::Trim { before }).await.map(|_| Response::Done)?
        }
        ClientRequest::Retain { max_bytes, max_age, drop_applied, pass_cursors } => {
            let mut retention =
                Retention::new().drop_applied(drop_applied).pass_cursors(pass_cursors);
            (retention.max_bytes, retention.max_age) = (max_bytes, max_age);
            cleaning::retain(log, host, vec![retention]).await?;
            Response::Done
        }
        _ => return Err(unexpected().into()),
    })
}

async fn locate(host: &Host, leading: Option<Epoch>) -> NodeInfo {
    let log = &host.default_log;
    if let Some(least) = leading {
        let mut changes = log.watch_leadership();
        let _ =
            timeout(LONG_POLL, changes.wait_for(|now| now.is_leader && now.epoch >= least)).await;
    }
    let Leadership { leader, epoch, is_leader } = log.leadership();
    let members = log.with_record(|it| it.members.values().map(|it| it.address.clone()).collect());
    NodeInfo {
        cluster: host.default_cluster(),
        epoch,
        leads: is_leader,
        has_leader: leader.is_some(),
        addresses: members
            .unwrap_or_else(|| host.config.protocol.peers.values().cloned().collect()),
        limits: host.config.limits,
        mark: log.mark(),
    }
}

async fn status(host: &Host) -> Answer {
    host.default_log.refresh_status().await?;
    let mut status = host.status().await?;
    status.clock = Some(OsDisk.now());
    let is_late =
        status.ready && !host.topics.is_topics_only() && !host.default_log.has_stored_settings();
    let settings = is_late.then(|| "its settings are not in the coordinator yet".into());
    Ok(Response::Status(Box::new(status), raft::problem(host).or(settings)))
}

async fn read(
    host: &Host,
    log: &impl Hosted,
    responder: &mut Responder<Answer>,
    from: Option<Offset>,
    max_bytes: usize,
) -> Answer {
    let has_leader = log.leadership().leader.is_some();
    let mut asked = from;
    loop {
        let Bounds { log: id, first_offset, mark } = log.bounds()?;
        let start = *asked.get_or_insert(first_offset);
        let batches = match start {
            _ if start < first_offset => Err(Error::gone(start, first_offset)),
            _ if start >= mark => Ok(Bytes::new()),
            _ => {
                let read =
                    |most| on_entries(host, log, start, move |log| log.read_batches(start, most));
                responder.fill(max_bytes, read).await
            }
        };
        match batches.map_err(|error| (error.first_offset(), error)) {
            Ok(batches) => {
                return Ok(Response::Chunk(Chunk {
                    log: id,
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

/// The table of producers also holds batches that could still be lost, so the answer waits until
/// all that it could speak of is committed.
async fn last_sequence(
    host: &Host,
    log: &impl Hosted,
    producer: u64,
) -> Result<Option<u64>, Failure> {
    let leadership = log.leadership();
    let confirm_mark = || log.ask_offset(protocol::Request::ConfirmMark);
    confirm_mark().await?;
    let (sequence, end) =
        on_log(host, log, move |log| Ok((log.last_sequence(producer)?, log.next_offset()))).await?;
    log.await_mark(end, LONG_POLL).await;
    match confirm_mark().await? >= end && log.leadership() == leadership {
        true => Ok(sequence),
        false => Err(Failure::NotLeader),
    }
}
