//! A cluster's consumer groups: listing, describing, resetting and deleting them.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use crate::consumer::group_start;
use crate::entry::TIDELOG_NO_OFFSET;
use crate::log::tidelog_log;
use crate::pointer::{cleared, given, put, text};
use crate::status::{c_text, guard, guard_some, release, tidelog_status};
use crate::topics::cluster;

/// In place of a partition's number: all of them.
pub const TIDELOG_ALL_PARTITIONS: u32 = 0xFFFF_FFFF;

/// A cluster's groups at one moment, in order of name. Free it with tidelog_group_list_free.
pub struct tidelog_group_list {
    /// Each with how many members it has.
    groups: Vec<(CString, usize)>,
    next: usize,
}

/// Lists every group whose topics this client may read.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_groups(
    log: Option<&tidelog_log>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_group_list>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, groups) = (out?, cluster(log)?.groups()?);
        let groups = groups.iter().map(|it| (c_text(&it.name), it.members)).collect();
        *out = Some(Box::new(tidelog_group_list { groups, next: 0 }));
        Ok(())
    })
}

/// The next group, or TIDELOG_NONE after the last. `name` lives as long as the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_group_list_next(
    list: Option<&mut tidelog_group_list>,
    name: Option<&mut MaybeUninit<*const c_char>>,
    members: Option<&mut MaybeUninit<usize>>,
) -> tidelog_status {
    guard_some(|| {
        let list = given(list, "list")?;
        Ok(list.groups.get(list.next).map(|group| {
            list.next += 1;
            put(name, group.0.as_ptr());
            put(members, group.1);
        }))
    })
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_group_list_free(list: Option<Box<tidelog_group_list>>) {
    release(list);
}

/// Where a group stands in one partition. Only the library makes these, and later versions may add
/// fields at the end.
#[repr(C)]
pub struct tidelog_group_partition {
    pub topic: *const c_char,
    pub partition: u32,
    /// The next offset to handle, or TIDELOG_NO_OFFSET if the group starts at the first entry.
    pub offset: u64,
    /// How far that is below the high-water mark, or TIDELOG_NO_OFFSET if no replica has answered.
    pub lag: u64,
    /// The id of the member that owns it, or NULL.
    pub member: *const c_char,
    /// The text that was committed with the offset. Never NULL.
    pub metadata: *const c_char,
}

/// A group's partitions at one moment. Free it with tidelog_group_description_free.
pub struct tidelog_group_description {
    partitions: Vec<tidelog_group_partition>,
    /// What those point to.
    _texts: Vec<CString>,
    next: usize,
}

/// Describes a group. If there is none of this name, it is TIDELOG_NOT_A_LOG.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_describe_group(
    log: Option<&tidelog_log>,
    name: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_group_description>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        // SAFETY: the header asks for a string.
        let (out, name, mut texts) = (out?, unsafe { text(name, "name") }?, Vec::new());
        let mut keep = |text: &str| {
            texts.push(c_text(text));
            texts[texts.len() - 1].as_ptr()
        };
        let partitions = cluster(log)?.describe_group(name)?.partitions.into_iter();
        let partitions = partitions.map(|it| tidelog_group_partition {
            topic: keep(&it.topic),
            partition: it.partition,
            offset: it.offset.map_or(TIDELOG_NO_OFFSET, u64::from),
            lag: it.lag.unwrap_or(TIDELOG_NO_OFFSET),
            member: it.member.as_deref().map_or(ptr::null(), &mut keep),
            metadata: keep(&it.metadata),
        });
        let partitions = partitions.collect();
        *out = Some(Box::new(tidelog_group_description { partitions, _texts: texts, next: 0 }));
        Ok(())
    })
}

/// The next partition, or TIDELOG_NONE after the last. It lives as long as the description.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_group_description_next(
    description: Option<&mut tidelog_group_description>,
    partition: Option<&mut MaybeUninit<*const tidelog_group_partition>>,
) -> tidelog_status {
    guard_some(|| {
        let out = given(partition, "partition")?.write(ptr::null());
        let tidelog_group_description { partitions, next, .. } = given(description, "description")?;
        Ok(partitions.get(*next).map(|it| (*out, *next) = (it, *next + 1)))
    })
}

/// Frees the description.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_group_description_free(
    description: Option<Box<tidelog_group_description>>,
) {
    release(description);
}

/// Moves a group's offset in one partition of a topic, or in TIDELOG_ALL_PARTITIONS. `to` is a
/// tidelog_start. It makes the group if there is none. While that has members it is TIDELOG_CONFLICT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_reset_group(
    log: Option<&tidelog_log>,
    name: *const c_char,
    topic: *const c_char,
    partition: u32,
    to: i32,
    value: i64,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for strings.
        let (name, topic) = unsafe { (text(name, "name")?, text(topic, "topic")?) };
        let partition = Some(partition).filter(|it| *it != TIDELOG_ALL_PARTITIONS);
        cluster(log)?.reset_group(name, topic, partition, group_start(to, value)?)
    })
}

/// Deletes a group with its offsets. While it has members it is TIDELOG_CONFLICT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_delete_group(
    log: Option<&tidelog_log>,
    name: *const c_char,
) -> tidelog_status {
    // SAFETY: the header asks for a string.
    guard(|| cluster(log)?.delete_group(unsafe { text(name, "name") }?))
}
