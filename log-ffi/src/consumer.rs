//! A member of a consumer group.

use std::ffi::{CString, c_char};
use std::mem::{MaybeUninit, take};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use tidelog::{Consumer, ConsumerEvent, ConsumerOptions, GroupStart, Offset, Result};

use crate::entry::{Held, TIDELOG_NO_OFFSET, tidelog_entry};
use crate::log::tidelog_log;
use crate::pointer::{array, cleared, given, text};
use crate::status::{c_text, guard, guard_some, invalid, release, tidelog_status};
use crate::topics::cluster;

/// Where in each partition a group begins, or is reset to. The last two come with a value.
#[repr(C)]
pub enum tidelog_start {
    /// At the first entry that is kept.
    TIDELOG_START_FIRST = 0,
    /// After the last committed entry.
    TIDELOG_START_END = 1,
    /// So as to skip no entry of this time, in Unix milliseconds, or later.
    TIDELOG_START_TIME = 2,
    /// At this offset.
    TIDELOG_START_OFFSET = 3,
}

pub(crate) fn group_start(start: i32, value: i64) -> Result<GroupStart> {
    use tidelog_start::*;
    Ok(match start {
        _ if start == TIDELOG_START_FIRST as i32 => GroupStart::First,
        _ if start == TIDELOG_START_END as i32 => GroupStart::End,
        _ if start == TIDELOG_START_TIME as i32 => GroupStart::Time(value),
        _ if start == TIDELOG_START_OFFSET as i32 => {
            let negative = |_| invalid(format!("an offset cannot be {value}"));
            GroupStart::Offset(Offset(value.try_into().map_err(negative)?))
        }
        _ => return Err(invalid(format!("{start} is no tidelog_start"))),
    })
}

/// How a consumer takes part in its group. Free it with tidelog_consumer_options_free, as soon as
/// you like.
#[derive(Default)]
pub struct tidelog_consumer_options(ConsumerOptions);

/// The defaults. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_consumer_options_new() -> Box<tidelog_consumer_options> {
    Box::default()
}

/// Sets an option, written as a node's settings are:
///
///     name             what the member's id starts with
///     skip_gone        "true" to go on at the first entry once retention has passed the offset
///     session_timeout  how long it may be frozen or cut off ("8s")
///     handler_timeout  how long the program may neither ask for an event nor commit ("5m")
///     expire_after     how long the group keeps offsets that no member uses ("30d")
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_consumer_options_set(
    options: Option<&mut tidelog_consumer_options>,
    name: *const c_char,
    value: *const c_char,
) -> tidelog_status {
    // SAFETY: the header asks for strings.
    guard(|| unsafe {
        given(options, "options")?.0.set(text(name, "name")?, text(value, "value")?)
    })
}

/// Where the group begins in a topic that is new to it. `start` is a tidelog_start.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_consumer_options_set_start(
    options: Option<&mut tidelog_consumer_options>,
    start: i32,
    value: i64,
) -> tidelog_status {
    guard(|| {
        let (options, start) = (given(options, "options")?, group_start(start, value)?);
        options.0 = take(&mut options.0).start(start);
        Ok(())
    })
}

/// Frees the options.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_consumer_options_free(options: Option<Box<tidelog_consumer_options>>) {
    release(options);
}

/// What a consumer has for its program. Pass over any kind that a later version adds.
#[repr(C)]
pub enum tidelog_event_kind {
    /// The next entry of one of its partitions.
    TIDELOG_EVENT_ENTRY = 0,
    /// It owns this partition from now on.
    TIDELOG_EVENT_ASSIGNED = 1,
    /// This partition is going to another member. Commit what has been handled of it now: the next
    /// tidelog_consumer_next lets it go.
    TIDELOG_EVENT_REVOKED = 2,
    /// This partition may be another member's already, and commits for it are refused.
    TIDELOG_EVENT_LOST = 3,
}

/// Only the library makes these, and later versions may add fields at the end.
#[repr(C)]
pub struct tidelog_event {
    pub kind: tidelog_event_kind,
    pub partition: u32,
    pub topic: *const c_char,
    /// NULL unless it is an entry.
    pub entry: *const tidelog_entry,
    /// An entry's offset. For a partition that is assigned, the group's offset there, if it has
    /// one. Otherwise TIDELOG_NO_OFFSET.
    pub offset: u64,
    /// For a partition that is assigned, the text that was committed with that offset. Never NULL.
    pub metadata: *const c_char,
}

/// A member of a consumer group. It is given the entries of the partitions that it owns, each
/// partition's in order, and sends its heartbeats by itself. Whoever owns a partition next goes on
/// after the last commit, so every entry is handled at least once.
///
/// It uses the connections of the log that it came from. Free it with tidelog_consumer_free.
pub struct tidelog_consumer {
    consumer: Consumer,
    event: MaybeUninit<tidelog_event>,
    entry: Held,
    topic: (Arc<str>, CString),
    metadata: CString,
}

/// Joins a consumer group, which is made if there is none of this name. It shares the partitions of
/// these `count` topics among its members. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_consume(
    log: Option<&tidelog_log>,
    group: *const c_char,
    topics: *const *const c_char,
    count: usize,
    options: Option<&tidelog_consumer_options>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_consumer>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        // SAFETY: the header asks for a string, and for `count` more.
        let (out, group, topics) = unsafe {
            let topics = array(topics, count, "topics")?.iter().map(|&it| text(it, "topics"));
            (out?, text(group, "group")?, topics.collect::<Result<Vec<_>>>()?)
        };
        let options = options.map(|options| options.0.clone()).unwrap_or_default();
        *out = Some(Box::new(tidelog_consumer {
            consumer: cluster(log)?.consume(group, &topics, &options)?,
            event: MaybeUninit::uninit(),
            entry: Held::empty(),
            topic: Default::default(),
            metadata: CString::default(),
        }));
        Ok(())
    })
}

impl tidelog_consumer {
    /// The result is valid until the next.
    fn show(&mut self, event: ConsumerEvent) -> Option<*const tidelog_event> {
        use tidelog_event_kind::*;
        let (kind, owned) = match event {
            ConsumerEvent::Entry(it) => {
                let (entry, offset) = (self.entry.show(&it.entry), it.offset().0);
                return Some(self.put(
                    TIDELOG_EVENT_ENTRY,
                    (it.topic, it.partition),
                    entry,
                    offset,
                    "",
                ));
            }
            ConsumerEvent::Assigned(it) => (TIDELOG_EVENT_ASSIGNED, it),
            ConsumerEvent::Revoked(it) => (TIDELOG_EVENT_REVOKED, it),
            ConsumerEvent::Lost(it) => (TIDELOG_EVENT_LOST, it),
            _ => return None,
        };
        let offset = owned.offset.map_or(TIDELOG_NO_OFFSET, u64::from);
        Some(self.put(kind, (owned.topic, owned.partition), ptr::null(), offset, &owned.metadata))
    }

    fn put(
        &mut self,
        kind: tidelog_event_kind,
        (topic, partition): (Arc<str>, u32),
        entry: *const tidelog_entry,
        offset: u64,
        metadata: &str,
    ) -> *const tidelog_event {
        if topic != self.topic.0 {
            self.topic = (topic.clone(), c_text(&topic));
        }
        if metadata.as_bytes() != self.metadata.as_bytes() {
            self.metadata = c_text(metadata);
        }
        let (topic, metadata) = (self.topic.1.as_ptr(), self.metadata.as_ptr());
        self.event.write(tidelog_event { kind, partition, topic, entry, offset, metadata })
    }
}

/// Waits for the next event, across failovers, or gives TIDELOG_NONE after `timeout_ms`. The event
/// and all that it points to live until the next such call. It can be called again after a failure.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_consumer_next(
    consumer: Option<&mut tidelog_consumer>,
    timeout_ms: u64,
    event: Option<&mut MaybeUninit<*const tidelog_event>>,
) -> tidelog_status {
    guard_some(|| {
        let (out, this) = (given(event, "event")?.write(ptr::null()), given(consumer, "consumer")?);
        let next = this.consumer.next_event(Duration::from_millis(timeout_ms))?;
        Ok(next.and_then(|event| this.show(event)).map(|event| *out = event))
    })
}

/// Stores that the entries of a partition before `offset` have been handled: give an entry's offset
/// plus one. `metadata` may be NULL. If the partition is no longer this member's, it is
/// TIDELOG_CONFLICT, and nothing moves. A commit never moves an offset back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_consumer_commit(
    consumer: Option<&tidelog_consumer>,
    topic: *const c_char,
    partition: u32,
    offset: u64,
    metadata: *const c_char,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for strings.
        let (topic, metadata) = unsafe {
            (
                text(topic, "topic")?,
                if metadata.is_null() { "" } else { text(metadata, "metadata")? },
            )
        };
        given(consumer, "consumer")?.consumer.commit_offset(topic, partition, offset, metadata)
    })
}

/// Commits every entry that it has been given of the partitions that it still owns.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_consumer_commit_all(
    consumer: Option<&tidelog_consumer>,
) -> tidelog_status {
    guard(|| given(consumer, "consumer")?.consumer.commit_all())
}

/// Leaves the group, whose other members take over at once, and frees the consumer. It commits
/// nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_consumer_free(consumer: Option<Box<tidelog_consumer>>) {
    consumer.iter().for_each(|it| drop(it.consumer.close()));
    release(consumer);
}
