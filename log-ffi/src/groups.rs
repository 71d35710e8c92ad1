//! A cluster's consumer groups: listing, describing, resetting and deleting them.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr;

use crate::consumer::group_start;
use crate::entry::TIDELOG_NO_OFFSET;
use crate::log::tidelog_log;
use crate::pointer::{cleared, text};
use crate::rows::Rows;
use crate::status::{guard, release, tidelog_status};
use crate::topics::cluster;

/// In place of a partition's number: all of them.
pub const TIDELOG_ALL_PARTITIONS: u32 = 0xFFFF_FFFF;

/// A group in a list. Only the library makes these, and later versions may add
/// fields at the end.
#[repr(C)]
pub struct tidelog_group_summary {
    pub name: *const c_char,
    pub members: usize,
}

/// A cluster's groups at one moment, in order of name. Free it with tidelog_group_list_free.
pub struct tidelog_group_list(Rows<tidelog_group_summary>);

/// Lists every group whose topics this client may read.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_groups(
    log: Option<&tidelog_log>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_group_list>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, groups) = (out?, cluster(log)?.groups()?);
        let rows = Rows::new(&groups, |it, kept| tidelog_group_summary {
            name: kept.text(&it.name),
            members: it.members,
        });
        *out = Some(Box::new(tidelog_group_list(rows)));
        Ok(())
    })
}

/// The next group, or TIDELOG_NONE after the last. It lives as long as the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_group_list_next(
    list: Option<&mut tidelog_group_list>,
    out: Option<&mut MaybeUninit<*const tidelog_group_summary>>,
) -> tidelog_status {
    Rows::next(list.map(|it| &mut it.0), out)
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
pub struct tidelog_group_description(Rows<tidelog_group_partition>);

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
        let (out, name) = (out?, unsafe { text(name, "name") }?);
        let partitions = cluster(log)?.describe_group(name)?.partitions;
        let rows = Rows::new(&partitions, |it, kept| tidelog_group_partition {
            topic: kept.text(&it.topic),
            partition: it.partition,
            offset: it.offset.map_or(TIDELOG_NO_OFFSET, u64::from),
            lag: it.lag.unwrap_or(TIDELOG_NO_OFFSET),
            member: it.member.as_deref().map_or(ptr::null(), |id| kept.text(id)),
            metadata: kept.text(&it.metadata),
        });
        *out = Some(Box::new(tidelog_group_description(rows)));
        Ok(())
    })
}

/// The next partition, or TIDELOG_NONE after the last. It lives as long as the description.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_group_description_next(
    description: Option<&mut tidelog_group_description>,
    out: Option<&mut MaybeUninit<*const tidelog_group_partition>>,
) -> tidelog_status {
    Rows::next(description.map(|it| &mut it.0), out)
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
