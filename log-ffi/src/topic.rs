//! The handle on a topic: appends that find their partition, and a log for each of those.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use tidelog::Topic;

use crate::batch::{tidelog_record, with_record};
use crate::completion::{Completions, tidelog_completion};
use crate::log::tidelog_log;
use crate::pointer::{Context, cleared, given, put};
use crate::status::{guard, tidelog_status};

/// A named set of logs, its partitions. Entries of one key go to one partition, and are stored there
/// once each, in the order of their submits. There is no order across partitions.
///
/// It uses the connections of the log that it came from. Once that is closed or freed, it and its
/// readers and partitions give TIDELOG_CLOSED. Free it with tidelog_topic_free.
pub struct tidelog_topic {
    pub(crate) topic: Topic,
    completions: Completions,
}

impl tidelog_topic {
    pub(crate) fn boxed(topic: Topic) -> Box<Self> {
        Box::new(Self { topic, completions: Completions::default() })
    }
}

/// How many partitions it has, as far as this client knows.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_partitions(
    topic: Option<&tidelog_topic>,
    partitions: Option<&mut MaybeUninit<u32>>,
) -> tidelog_status {
    guard(|| given(topic, "topic").map(|it| put(partitions, it.topic.partitions())))
}

/// One partition, with all that a cluster's log can do, such as atomic batches and cursors. Free it
/// with tidelog_free. Only closing the log that the topic came from closes it.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_partition(
    topic: Option<&tidelog_topic>,
    partition: u32,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_log>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, client) = (out?, given(topic, "topic")?.topic.partition(partition)?);
        *out = Some(Box::new(tidelog_log::new(client.into(), false)));
        Ok(())
    })
}

/// Appends one entry, by its key or else to the partition that is being filled. It is committed on
/// return, in `partition` at `offset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_topic_append(
    topic: Option<&tidelog_topic>,
    record: *const tidelog_record,
    partition: Option<&mut MaybeUninit<u32>>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| {
        let topic = &given(topic, "topic")?.topic;
        // SAFETY: the header asks for a record of `size` bytes whose pointers are valid.
        let placed = unsafe { with_record(record, |record| topic.append(record)) }??;
        put(partition, placed.partition);
        put(offset, placed.offset);
        Ok(())
    })
}

/// As tidelog_submit, for a topic. It gives the partition at once, and the offset to `done`. A
/// topic's callbacks run as a log's do, on a thread of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_topic_submit(
    topic: Option<&tidelog_topic>,
    record: *const tidelog_record,
    done: tidelog_completion,
    context: *mut c_void,
    partition: Option<&mut MaybeUninit<u32>>,
) -> tidelog_status {
    guard(|| {
        let tidelog_topic { topic, completions } = given(topic, "topic")?;
        let pending = completions.prepare(done, Context::new(context))?;
        // SAFETY: the header asks for a record of `size` bytes whose pointers are valid.
        let ticket = unsafe { with_record(record, |record| topic.submit(record)) }??;
        put(partition, ticket.partition());
        if let Some(pending) = pending {
            pending.after(|| Ok(ticket.wait()?.offset));
        }
        Ok(())
    })
}

/// As tidelog_sync, for each partition.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_sync(topic: Option<&tidelog_topic>) -> tidelog_status {
    guard(|| given(topic, "topic")?.topic.sync())
}

/// Waits for the topic's completion callbacks, and frees the handle. No other thread of yours may
/// be in a call on it. Its readers and partitions go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_topic_free(topic: *mut tidelog_topic) {
    guard(|| {
        // SAFETY: it is null or a live handle. It is only shared, as callbacks may still use it.
        let Some(shared) = (unsafe { topic.as_ref() }) else { return Ok(()) };
        shared.completions.finish();
        // SAFETY: it came from a box, and now nobody else uses it.
        drop(unsafe { Box::from_raw(topic) });
        Ok(())
    });
}
