//! Answers one client's requests, in their order.
//!
//! Each request sees what those before it did, as in Kafka. Only `Produce` overlaps: the next is
//! read as soon as the last one's batches are queued, so that they can share a sync.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use log_replica::gateway::{Door, Incoming, Outgoing, Room, Session, Socket, Turn};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;

use crate::apis::{Header, Request, decode};
use crate::call::Call;
use crate::code::Code;
use crate::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};
use crate::produce::{self, Producing};
use crate::{admin, cluster, fetch, groups, offsets};

/// How many batches of one connection may be without a written answer.
const OPEN_BATCHES: u32 = 4096;

enum Answer {
    Ready(Vec<Bytes>),
    /// A task of its own waits for the commits, so that a client which reads nothing cannot keep
    /// the bytes in flight. It gives no bytes if the client wants no answer.
    Produced(JoinHandle<io::Result<Vec<Bytes>>>),
}

type Queued = (Answer, Room, OwnedSemaphorePermit);

/// `bulky` has the turns for building a [bulky](is_bulky) answer and finding room for it.
pub(crate) async fn serve(socket: Socket, door: Door, bulky: &Semaphore) -> io::Result<()> {
    let (Socket { incoming, outgoing }, (answers, queue)) = (socket, mpsc::unbounded_channel());
    let mut written = std::pin::pin!(write_answers(outgoing, queue));
    let read = tokio::select! {
        biased;
        read = read_requests(incoming, door, bulky, answers) => read,
        written = &mut written => return written,
    };
    // The requests before a malformed one are still answered.
    read.and(written.await)
}

async fn write_answers(
    mut outgoing: Outgoing,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    while let Some((answer, mut room, _slots)) = queue.recv().await {
        let parts = match answer {
            Answer::Ready(parts) => parts,
            Answer::Produced(task) => task.await??,
        };
        if !parts.is_empty() {
            room.hold(parts.iter().map(Bytes::len).sum()).await;
            outgoing.send(&parts, &room).await?;
        }
    }
    Ok(())
}

async fn read_requests(
    mut incoming: Incoming,
    door: Door,
    bulky: &Semaphore,
    answers: mpsc::UnboundedSender<Queued>,
) -> io::Result<()> {
    let slots = Arc::new(Semaphore::new(OPEN_BATCHES as usize));
    let (mut session, mut producing) = (None::<Session>, Producing::default());
    while let Some((frame, arrived)) = incoming.next(usize::MAX).await? {
        let (length, mut room) = (frame.len(), incoming.room());
        let (header, request, memory) = decode(frame)?;
        let wanted = match &request {
            Request::Produce(request) => produce::batches_in(request).clamp(1, OPEN_BATCHES),
            _ => OPEN_BATCHES,
        };
        let slots = slots.clone().acquire_many_owned(wanted).await.map_err(io::Error::other)?;
        if let Some(parts) = answer_without_cluster(&header, &request) {
            let _ = answers.send((Answer::Ready(parts), room, slots));
            continue;
        }
        // An answer without topics would be untrue. The client turns to another node.
        let session = match &session {
            Some(session) => session,
            None => session.insert(door.enter().await.map_err(io::Error::other)?),
        };
        let (call, bytes) = (Call { session, header: &header }, length + memory);
        let answer = match request {
            Request::Produce(request) => {
                let turn = incoming.carry_out(arrived, bytes).await;
                let committed = producing.start(&call, request).await;
                Answer::Produced(tokio::spawn(async move { (committed.await, turn).0 }))
            }
            request => {
                let turn: Option<Turn> = match Incoming::is_within_allowance(bytes) {
                    true => None,
                    false => Some(incoming.carry_out(arrived, bytes).await),
                };
                let may_wait_long = matches!(
                    request,
                    Request::Fetch(_) | Request::JoinGroup(_) | Request::SyncGroup(_)
                );
                let _building = if is_bulky(&request) { bulky.acquire().await.ok() } else { None };
                let parts = tokio::select! {
                    biased;
                    parts = answer(&call, request, turn, &mut room) => parts,
                    () = incoming.closed(), if may_wait_long => return Ok(()),
                };
                room.hold(parts.iter().map(Bytes::len).sum()).await;
                Answer::Ready(parts)
            }
        };
        let _ = answers.send((answer, room, slots));
    }
    Ok(())
}

/// Whether a small request can have a large answer, whose size shows only once that is built.
fn is_bulky(request: &Request) -> bool {
    match request {
        Request::Metadata(it) => it.topics.as_ref().is_none_or(Vec::is_empty),
        Request::OffsetFetch(_)
        | Request::DescribeGroups(_)
        | Request::ConsumerGroupDescribe(_)
        | Request::ListGroups(_) => true,
        _ => false,
    }
}

fn answer_without_cluster(header: &Header, request: &Request) -> Option<Vec<Bytes>> {
    let error = Code::ILLEGAL_SASL_STATE;
    Some(match request {
        Request::ApiVersions(_) => header.answer_with_versions(),
        Request::SaslHandshake(_) => {
            header.answer(&SaslHandshakeResponse { error, mechanisms: Vec::new() })
        }
        Request::SaslAuthenticate(_) => {
            let message = Some("this connection needs no login".into());
            header.answer(&SaslAuthenticateResponse { error, message, ..Default::default() })
        }
        _ => return None,
    })
}

/// A large request has a `turn`, which it must not keep for as long as its client likes.
async fn answer(
    call: &Call<'_>,
    request: Request,
    turn: Option<Turn>,
    room: &mut Room,
) -> Vec<Bytes> {
    let header = call.header;
    // These wait for other members. The group coordinator has limits of its own on what they hold.
    let turn = turn.filter(|_| !matches!(request, Request::JoinGroup(_) | Request::SyncGroup(_)));
    match request {
        Request::Fetch(it) => header.answer(&fetch::answer(call, it, turn.is_some(), room).await),
        Request::ListOffsets(it) => header.answer(&offsets::list(call, it).await),
        Request::OffsetForLeaderEpoch(it) => {
            header.answer(&offsets::ends_of_epochs(call, it).await)
        }
        Request::DeleteRecords(it) => header.answer(&offsets::delete_records(call, it).await),
        Request::InitProducerId(it) => header.answer(&produce::init_producer_id(call, &it)),
        Request::Metadata(it) => header.answer(&cluster::metadata(call, it).await),
        Request::DescribeCluster(it) => header.answer(&cluster::describe(call, &it)),
        Request::CreateTopics(it) => header.answer(&admin::create_topics(call, it).await),
        Request::DeleteTopics(it) => header.answer(&admin::delete_topics(call, it).await),
        Request::CreatePartitions(it) => header.answer(&admin::create_partitions(call, it).await),
        Request::DescribeConfigs(it) => header.answer(&admin::describe_configs(call, it).await),
        Request::AlterConfigs(it) => header.answer(&admin::replace_configs(call, it).await),
        Request::IncrementalAlterConfigs(it) => {
            header.answer(&admin::alter_configs(call, it).await)
        }
        Request::OffsetCommit(it) => header.answer(&groups::commit_offsets(call, it).await),
        Request::OffsetFetch(it) => header.answer(&groups::fetch_offsets(call, it).await),
        Request::FindCoordinator(it) => header.answer(&groups::find_coordinator(call, it).await),
        Request::JoinGroup(it) => header.answer(&groups::join(call, it).await),
        Request::Heartbeat(it) => header.answer(&groups::heartbeat(call, it).await),
        Request::LeaveGroup(it) => header.answer(&groups::leave(call, it).await),
        Request::SyncGroup(it) => header.answer(&groups::sync(call, it).await),
        Request::DescribeGroups(it) => header.answer(&groups::describe_classic(call, it).await),
        Request::ListGroups(it) => header.answer(&groups::list(call, it).await),
        Request::DeleteGroups(it) => header.answer(&groups::delete(call, it).await),
        Request::OffsetDelete(it) => header.answer(&groups::delete_offsets(call, it).await),
        Request::ConsumerGroupHeartbeat(it) => {
            header.answer(&groups::consumer_heartbeat(call, it).await)
        }
        Request::ConsumerGroupDescribe(it) => {
            header.answer(&groups::describe_consumer(call, it).await)
        }
        // These have been answered already.
        Request::Produce(_)
        | Request::ApiVersions(_)
        | Request::SaslHandshake(_)
        | Request::SaslAuthenticate(_) => Vec::new(),
    }
}
