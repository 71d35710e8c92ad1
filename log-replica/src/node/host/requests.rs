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

use super::{Host, raft};
use crate::api::{
    Answer, CHUNK_BYTES, Chunk, ClientRequest, Failure, LONG_POLL, NodeInfo, Response, unexpected,
};
use crate::net::frame::INLINE_BYTES;
use crate::net::service::{self, Responder};
use crate::net::tls::Right;
use crate::net::{Stream, address};
use crate::node::Leadership;
use crate::node::partition::{Asker, Event, Partition, cleaning, cursors};
use crate::protocol::{self, Reply};
use crate::runtime::unblock;

pub(in crate::node) async fn serve(
    host: &Arc<Host>,
    stream: Stream,
    right: Right,
) -> io::Result<()> {
    let mut calls = JoinSet::new();
    let handle = |request: ClientRequest, mut responder: Responder<Answer>| {
        let host = host.clone();
        let ClientRequest::Append { batch, ack, pipelined } = request else {
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                let answer = answer(&host, request, right, &mut responder).await;
                responder.send(answer);
            });
            return None;
        };
        let limits = host.config.limits;
        let submit = move |unpacked: Result<Batch>| match unpacked {
            Ok(batch) => {
                let request = protocol::Request::Append { batch, ack, pipelined };
                host.default_log.tell(Event::Request(request, acknowledge(&host, responder)));
            }
            Err(error) => responder.send(Err(error.into())),
        };
        if batch.len() > INLINE_BYTES {
            return Some(unblock(move || unpack(&limits, &batch)).map(submit).boxed());
        }
        submit(unpack(&limits, &batch));
        None
    };
    service::serve(stream, &host.budgets, handle).await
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
    let batch = Batch::from_wire(bytes)
        .map_err(|cause| Error::new(ErrorKind::InvalidInput, format!("cannot append: {cause}")))?;
    batch.check(limits)?;
    Ok(batch)
}

async fn on_log<T: Send + 'static>(
    host: &Host,
    work: impl FnOnce(&Log) -> Result<T> + Send + 'static,
) -> Result<T> {
    let log = host.default_log.served_log()?;
    host.disk.call_for_client(move || work(&log)).await
}

async fn answer(
    host: &Host,
    request: ClientRequest,
    right: Right,
    responder: &mut Responder<Answer>,
) -> Answer {
    if request.needs_admin() {
        right.require(Right::Admin, "changing the cluster or trimming its log")?;
    }
    let partition = &*host.default_log;
    if let ClientRequest::Read { mark, .. } = request {
        partition.await_mark(mark, LONG_POLL).await;
    }
    if request.has_bulky_answer() {
        responder.make_room().await;
    }
    let capped = |max_bytes: u32| max_bytes.clamp(1, CHUNK_BYTES) as usize;
    let command = async |request| partition.ask(request).await.map(|_| Response::Done);
    Ok(match request {
        ClientRequest::Append { .. } => return Err(unexpected().into()),
        ClientRequest::Locate { leading } => Response::NodeInfo(locate(host, leading).await),
        ClientRequest::Read { from, max_bytes, .. } => {
            read(host, responder, from, capped(max_bytes)).await?
        }
        ClientRequest::ConfirmMark => {
            Response::Offset(partition.ask_offset(protocol::Request::ConfirmMark).await?)
        }
        ClientRequest::OffsetAt(time) => {
            Response::Offset(on_log(host, move |log| log.offset_at(time)).await?)
        }
        ClientRequest::LastSequence(producer) => {
            Response::Number(last_sequence(partition, producer).await?)
        }
        ClientRequest::Stats => Response::Stats(Box::new(on_log(host, |log| log.stats()).await?)),
        ClientRequest::Status => status(host).await?,
        ClientRequest::Describe => {
            // Cursors first: none may be past the mark that is described.
            let cursors = cursors::list(partition).await?;
            let summary = on_log(host, |log| log.describe()).await?;
            Response::Bytes(summary.with_cursors(cursors).to_bytes().into())
        }
        ClientRequest::ReadForRepair { from, max_bytes } => {
            let read = |most| on_log(host, move |log| log.read_for_repair(from, most));
            Response::Bytes(responder.fill(capped(max_bytes), read).await?)
        }
        ClientRequest::ReadCheckpoint { offset, position, max_bytes } => {
            let read = |most| on_log(host, move |log| log.read_checkpoint(offset, position, most));
            Response::Bytes(responder.fill(capped(max_bytes), read).await?)
        }
        ClientRequest::Cursor(name) => {
            Response::Number(cursors::read(partition, &name).await?.map(u64::from))
        }
        ClientRequest::Cursors => Response::Cursors(cursors::list(partition).await?),
        ClientRequest::MoveCursor { name, expected, to } => {
            cursors::change(partition, &name, expected, to).await?;
            Response::Done
        }
        ClientRequest::Trim(before) => command(protocol::Request::Trim { before }).await?,
        ClientRequest::Retain { max_bytes, max_age, drop_applied, pass_cursors } => {
            let mut retention =
                Retention::new().drop_applied(drop_applied).pass_cursors(pass_cursors);
            (retention.max_bytes, retention.max_age) = (max_bytes, max_age);
            cleaning::retain(partition, host, vec![retention]).await?;
            Response::Done
        }
        ClientRequest::AddMember(id, address) => {
            address::host(&address)?;
            command(protocol::Request::AddMember { id, address }).await?
        }
        ClientRequest::MoveMember(id, address) => {
            address::host(&address)?;
            command(protocol::Request::MoveMember { id, address }).await?
        }
        ClientRequest::RemoveMember(id) => {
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
        cluster: host.cluster(),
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
    let is_late = status.ready && !host.default_log.has_stored_settings();
    let settings = is_late.then(|| "its settings are not in the coordinator yet".into());
    Ok(Response::Status(Box::new(status), raft::problem(host).or(settings)))
}

async fn read(
    host: &Host,
    responder: &mut Responder<Answer>,
    from: Option<Offset>,
    max_bytes: usize,
) -> Answer {
    let (log, has_leader) =
        (host.default_log.served_log()?, host.default_log.leadership().leader.is_some());
    let mut asked = from;
    loop {
        let (mark, first_offset) = (log.high_watermark(), log.first_offset());
        let start = *asked.get_or_insert(first_offset);
        let batches = match start {
            _ if start < first_offset => Err(Error::gone(start, first_offset)),
            _ if start >= mark => Ok(Bytes::new()),
            _ => {
                let read = |most| on_log(host, move |log| log.read_batches(start, most));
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

/// The table of producers also holds batches that could still be lost, so the answer waits until
/// all that it could speak of is committed.
async fn last_sequence(partition: &Partition, producer: u64) -> Result<Option<u64>, Failure> {
    let (log, leadership) = (partition.log()?, partition.leadership());
    let confirm_mark = || partition.ask_offset(protocol::Request::ConfirmMark);
    confirm_mark().await?;
    let (sequence, end) = (log.last_sequence(producer)?, log.next_offset());
    partition.await_mark(end, LONG_POLL).await;
    match confirm_mark().await? >= end && partition.leadership() == leadership {
        true => Ok(sequence),
        false => Err(Failure::NotLeader),
    }
}
