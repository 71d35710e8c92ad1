//! A topic at one moment: its settings, and each partition's leader, replicas and offsets.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use tidelog::Offset;

use crate::entry::TIDELOG_NO_OFFSET;
use crate::pointer::{cleared, given, put};
use crate::rows::Rows;
use crate::status::{c_text, guard, release, tidelog_status};
use crate::topic::tidelog_topic;

/// One partition, as its replicas see it. Only the library makes these, and later versions may add
/// fields at the end.
#[repr(C)]
pub struct tidelog_partition_status {
    pub partition: u32,
    /// 1 if a node takes its appends, or else 0.
    pub has_leader: u8,
    /// That node's id, if there is one.
    pub leader: u64,
    /// The ids of the nodes that hold it. While it moves, both the old and the new.
    pub replicas: *const u64,
    pub replica_count: usize,
    /// Those that vote and keep up, as far as the leader knows.
    pub in_sync: *const u64,
    pub in_sync_count: usize,
    /// The first offset that can be read, or TIDELOG_NO_OFFSET if no replica has answered.
    pub first_offset: u64,
    /// The offset after the last committed entry, or TIDELOG_NO_OFFSET if no replica has answered.
    pub high_watermark: u64,
}

/// A setting, as tidelog_topic_options_set takes it. Only the library makes these, and later
/// versions may add fields at the end.
#[repr(C)]
pub struct tidelog_topic_setting {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// A topic's settings and partitions at one moment. Free it with tidelog_topic_description_free.
pub struct tidelog_topic_description {
    name: CString,
    replicas: u32,
    settings: Rows<tidelog_topic_setting>,
    partitions: Rows<tidelog_partition_status>,
}

/// Describes a topic. If it has been deleted, it is TIDELOG_NOT_A_LOG.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_describe(
    topic: Option<&tidelog_topic>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic_description>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, status) = (out?, given(topic, "topic")?.topic.describe()?);
        let settings = Rows::new(&Vec::from_iter(status.settings), |(name, value), kept| {
            tidelog_topic_setting { name: kept.text(name), value: kept.text(value) }
        });
        let partitions = Rows::new(&status.partitions, |it, kept| {
            let known = |offset: Offset| if it.reachable { offset.0 } else { TIDELOG_NO_OFFSET };
            tidelog_partition_status {
                partition: it.partition,
                has_leader: it.leader.is_some().into(),
                leader: it.leader.map_or(0, |id| id.0),
                replicas: kept.numbers(it.replicas.iter().map(|id| id.0)),
                replica_count: it.replicas.len(),
                in_sync: kept.numbers(it.in_sync.iter().map(|id| id.0)),
                in_sync_count: it.in_sync.len(),
                first_offset: known(it.first_offset),
                high_watermark: known(it.high_watermark),
            }
        });
        let (name, replicas) = (c_text(&status.name), status.replicas);
        *out = Some(Box::new(tidelog_topic_description { name, replicas, settings, partitions }));
        Ok(())
    })
}

/// The topic's name. It lives as long as the description.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_description_name(
    description: Option<&tidelog_topic_description>,
    out: Option<&mut MaybeUninit<*const c_char>>,
) -> tidelog_status {
    guard(|| {
        let out = given(out, "out")?.write(ptr::null());
        given(description, "description").map(|it| *out = it.name.as_ptr())
    })
}

/// How many nodes should hold each partition.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_description_replicas(
    description: Option<&tidelog_topic_description>,
    replicas: Option<&mut MaybeUninit<u32>>,
) -> tidelog_status {
    guard(|| given(description, "description").map(|it| put(replicas, it.replicas)))
}

/// The next partition, or TIDELOG_NONE after the last. It lives as long as the description.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_description_next(
    description: Option<&mut tidelog_topic_description>,
    out: Option<&mut MaybeUninit<*const tidelog_partition_status>>,
) -> tidelog_status {
    Rows::next(description.map(|it| &mut it.partitions), out)
}

/// The next setting that is not at its default, in order of name, or TIDELOG_NONE after the last.
/// It lives as long as the description.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_description_next_setting(
    description: Option<&mut tidelog_topic_description>,
    out: Option<&mut MaybeUninit<*const tidelog_topic_setting>>,
) -> tidelog_status {
    Rows::next(description.map(|it| &mut it.settings), out)
}

/// Frees the description.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_description_free(
    description: Option<Box<tidelog_topic_description>>,
) {
    release(description);
}
