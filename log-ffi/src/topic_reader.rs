//! Reading all the partitions of a topic.

use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use tidelog::{Error, ErrorKind, Offset, Result, TopicReader, TopicStart};

use crate::entry::{Held, tidelog_entry};
use crate::pointer::{array, cleared, given, put, room};
use crate::status::{guard, guard_some, release, tidelog_status};
use crate::topic::tidelog_topic;

/// The committed entries of a topic: each partition's in order, and in no order across partitions.
/// Free it with tidelog_topic_reader_free.
pub struct tidelog_topic_reader {
    source: TopicReader,
    current: Held,
}

fn read(
    topic: Option<&tidelog_topic>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic_reader>>>>,
    start: impl FnOnce() -> Result<TopicStart>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, source) = (out?, given(topic, "topic")?.topic.read(start()?)?);
        *out = Some(Box::new(tidelog_topic_reader { source, current: Held::empty() }));
        Ok(())
    })
}

/// Reads the first `count` partitions from these offsets, and any others from their start. So with
/// NULL and 0 it reads the whole topic.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_topic_read(
    topic: Option<&tidelog_topic>,
    offsets: *const u64,
    count: usize,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic_reader>>>>,
) -> tidelog_status {
    read(topic, out, || {
        // SAFETY: the header asks for `count` of them.
        let offsets = unsafe { array(offsets, count, "offsets") }?;
        Ok(TopicStart::Offsets(offsets.iter().map(|&at| Offset(at).min(Offset::MAX)).collect()))
    })
}

/// Reads so as to skip no entry whose timestamp is `time` or later, in Unix milliseconds.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_read_since(
    topic: Option<&tidelog_topic>,
    time: i64,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic_reader>>>>,
) -> tidelog_status {
    read(topic, out, || Ok(TopicStart::Time(time)))
}

/// Reads what is committed after this call.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_read_from_end(
    topic: Option<&tidelog_topic>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic_reader>>>>,
) -> tidelog_status {
    read(topic, out, || Ok(TopicStart::End))
}

/// As tidelog_reader_next, and gives the entry's partition too.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_reader_next(
    reader: Option<&mut tidelog_topic_reader>,
    partition: Option<&mut MaybeUninit<u32>>,
    entry: Option<&mut MaybeUninit<*const tidelog_entry>>,
) -> tidelog_status {
    guard_some(|| {
        let (entry, reader) = (given(entry, "entry")?.write(ptr::null()), given(reader, "reader")?);
        Ok(reader.source.next().transpose()?.map(|next| {
            put(partition, next.partition);
            *entry = reader.current.show(&next);
        }))
    })
}

/// As tidelog_reader_wait, for an entry in any partition, also in one that is added meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_reader_wait(
    reader: Option<&mut tidelog_topic_reader>,
    timeout_ms: u64,
) -> tidelog_status {
    guard(|| match given(reader, "reader")?.source.wait(Duration::from_millis(timeout_ms))? {
        true => Ok(()),
        false => {
            Err(Error::new(ErrorKind::TimedOut, format!("no entry came within {timeout_ms} ms")))
        }
    })
}

/// For each partition, the offset that it reads next: what to give tidelog_topic_read to go on from
/// here. It fills at most `capacity` of them, and `count` is how many there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_topic_reader_next_offsets(
    reader: Option<&tidelog_topic_reader>,
    offsets: *mut u64,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> tidelog_status {
    guard(|| {
        let next = given(reader, "reader")?.source.next_offsets();
        // SAFETY: the header asks for room for `capacity` of them.
        for (slot, offset) in unsafe { room(offsets, capacity, "offsets") }?.iter_mut().zip(&next) {
            slot.write(offset.0);
        }
        put(count, next.len());
        Ok(())
    })
}

/// Frees the reader and its current entry.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_reader_free(reader: Option<Box<tidelog_topic_reader>>) {
    release(reader);
}
