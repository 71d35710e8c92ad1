//! Fetches a consumer's entries ahead of its program.
//!
//! For each topic it waits for news of the partitions that the member owns, which wakes no log. It
//! then reads those that have something, a few at a time. A slow read gives up its turn, so partitions
//! that are unavailable hold up no others.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use log_core::{Epoch, Position};
use log_segment::{Entries, Error, ErrorKind, Result};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::Shared;
use super::feeds::{Fetched, Step};
use crate::api::groups::Span;
use crate::api::{CHUNK_BYTES, ClientRequest, Response, unexpected};
use crate::client::Topic;
use crate::client::deadline::Deadline;
use crate::client::groups::gone;
use crate::client::reader::end_of;
use crate::client::topic_reader::await_marks;
use crate::topics::LogKey;

/// How many steps have a turn at once, and how long one lasts.
const TURNS: usize = 16;
const TURN: Duration = Duration::from_millis(250);

/// What a read asks for beside that many others, since all may be answered at once.
const SMALL_CHUNK_BYTES: u32 = 64 << 10;

/// How long a partition rests after a failure that the program has been told of.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn run(shared: &Shared) -> ! {
    let watchers = join_all(shared.topics.values().map(|(_, topic)| watch(shared, topic)));
    tokio::select! {
        _ = watchers => unreachable!("a consumer has a topic, and its watcher never ends"),
        never = fetch(shared) => never,
    }
}

async fn watch(shared: &Shared, topic: &Topic) {
    let mut grants = shared.grants.subscribe();
    loop {
        grants.mark_unchanged();
        let known = shared.state.lock().feeds.known_marks(topic.id());
        let count = known.as_ref().map_or(0, |it| it.known.len() as u32);
        let news = async {
            let Some(known) = known else { return std::future::pending().await };
            if known.known.last().is_some_and(|last| last.0 >= topic.partitions()) {
                topic.refresh().await?;
            }
            await_marks(topic, known).await
        };
        let pause = tokio::select! {
            _ = grants.changed() => continue,
            news = news => match news {
                Ok(marks) => {
                    let feeds = &mut shared.state.lock().feeds;
                    // Newer marks are of no use while the known ones cannot be reached.
                    let pause = Duration::from_millis(if feeds.has_backlog() { 20 } else { 0 });
                    marks.into_iter().for_each(|(index, it)| feeds.on_mark(topic.id().log(index), it));
                    pause + Duration::from_micros(10) * count
                }
                Err(error) => {
                    shared.fail(error);
                    FAILURE_PAUSE
                }
            }
        };
        shared.has_steps.notify_one();
        // A timer cannot wait for less.
        if pause >= Duration::from_millis(1) {
            sleep(pause).await;
        }
    }
}

async fn fetch(shared: &Shared) -> ! {
    let turns = Semaphore::new(TURNS);
    let (mut steps, mut resting) = (FuturesUnordered::new(), FuturesUnordered::new());
    loop {
        while let Ok(turn) = turns.try_acquire()
            && let Some((key, epoch, step)) = shared.next_step()
        {
            let max_bytes = if steps.len() < TURNS { CHUNK_BYTES } else { SMALL_CHUNK_BYTES };
            steps.push(async move {
                let mut taking = std::pin::pin!(take(shared, key, epoch, step, max_bytes));
                if let Ok(taken) = timeout(TURN, &mut taking).await {
                    return (key, epoch, taken);
                }
                drop(turn);
                shared.has_steps.notify_one();
                (key, epoch, taking.await)
            });
        }
        let (key, epoch) = tokio::select! {
            Some((key, epoch, taken)) = steps.next() => match taken {
                Ok(()) => (key, epoch),
                Err(error) => {
                    // The entries before a failure come first.
                    shared.change(key, epoch, |it| it.feeds.is_drained(key).then(|| it.fail(error)));
                    resting.push(async move {
                        sleep(FAILURE_PAUSE).await;
                        (key, epoch)
                    });
                    continue;
                }
            },
            Some(rested) = resting.next() => rested,
            () = shared.has_steps.notified() => continue,
        };
        shared.change(key, epoch, |state| state.feeds.on_done(key));
    }
}

async fn take(shared: &Shared, key: LogKey, grant: u64, step: Step, max_bytes: u32) -> Result<()> {
    let (_, topic) = &shared.topics[&key.topic];
    let rewind = |Span { epoch, mark, .. }, offset| {
        shared.change(key, grant, |state| {
            let next = state.membership.rewind(key, Position::new(epoch, offset));
            state.feeds.seek(key, next, Some(mark));
        });
    };
    match step {
        Step::Start => topic.span(key.index, Epoch(u64::MAX)).await.map(|it| rewind(it, it.start)),
        Step::Check(at) => {
            topic.span(key.index, at.epoch).await.map(|it| rewind(it, it.end_of_epoch))
        }
        Step::Read(from) => match read(topic, key.index, from, max_bytes).await {
            Ok(fetched) => {
                shared
                    .change(key, grant, |state| fetched.map(|it| state.feeds.on_fetched(key, it)));
                Ok(())
            }
            Err(error) => {
                let first = error.first_offset().ok_or(error)?;
                let (group, error) = (&shared.group, gone(topic, key.index, from.offset, first));
                let is_drained = shared.state.lock().feeds.is_drained(key);
                if !shared.options.skip_gone || !is_drained {
                    return Err(
                        error.context(format!("reset the group {group:?}, or use skip_gone"))
                    );
                }
                tracing::warn!("the group {group:?} skips entries: {error}");
                let next = Position::new(from.epoch, first);
                shared.change(key, grant, |state| {
                    state.membership.on_given(key, next);
                    state.feeds.seek(key, next, None);
                });
                Ok(())
            }
        },
    }
}

/// `None` if the replica that was asked has nothing there yet.
async fn read(
    topic: &Topic,
    index: u32,
    from: Position,
    max_bytes: u32,
) -> Result<Option<Fetched>> {
    let client = topic.partition(index)?;
    let (route, from) = (&client.log.route, from.offset);
    let mut affinity = client.log.source.lock().clone().or(route.first_choice());
    let request = ClientRequest::Read { from: Some(from), max_bytes, mark: from + 1 };
    let response =
        route.call_replica(&mut affinity, &request, &Deadline::new(client.timeout)).await;
    let Response::Chunk(chunk) = response? else { return Err(unexpected()) };
    let mut end = end_of(&chunk)?;
    end.offset = end.offset.min(chunk.mark);
    if chunk.from != from {
        return Err(Error::new(ErrorKind::Unsupported, "the node answered for another offset"));
    }
    if end.offset <= from {
        affinity = route.freshest().await;
    }
    *client.log.source.lock() = affinity;
    let (bytes, mark) = (chunk.batches.len(), chunk.mark);
    let entries = Entries::new(chunk.log, chunk.batches, from..end.offset.max(from));
    Ok((end.offset > from).then_some(Fetched { entries, bytes, end, mark }))
}
