//! A cluster's topics: making, opening, changing, deleting and listing them.

use std::ffi::c_char;
use std::mem::{MaybeUninit, take};

use tidelog::cluster::blocking::Client;
use tidelog::{Result, TopicOptions};

use crate::log::{opened, tidelog_log};
use crate::pointer::{cleared, given, text};
use crate::rows::Rows;
use crate::status::{guard, invalid, release, tidelog_status};
use crate::topic::tidelog_topic;

/// What to make a topic with, or to change about one. Free it with tidelog_topic_options_free, as
/// soon as you like. The cluster checks it when it is used.
#[derive(Default)]
pub struct tidelog_topic_options(TopicOptions);

pub(crate) fn cluster(log: Option<&tidelog_log>) -> Result<&Client> {
    let refusal = || invalid("only a cluster has topics: use tidelog_connect or tidelog_node_log");
    opened(log)?.cluster().ok_or_else(refusal)
}

fn change(
    options: Option<&mut tidelog_topic_options>,
    edit: impl FnOnce(TopicOptions) -> TopicOptions,
) -> Result<()> {
    given(options, "options").map(|options| options.0 = edit(take(&mut options.0)))
}

/// For a new topic: one partition, up to three replicas, and nothing is ever deleted. For a change:
/// none. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_options_new() -> Box<tidelog_topic_options> {
    Box::default()
}

/// How many partitions it has. They can be added, which moves keys, and never removed.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_options_set_partitions(
    options: Option<&mut tidelog_topic_options>,
    partitions: u32,
) -> tidelog_status {
    guard(|| change(options, |options| options.partitions(partitions)))
}

/// How many nodes hold each partition.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_options_set_replicas(
    options: Option<&mut tidelog_topic_options>,
    replicas: u32,
) -> tidelog_status {
    guard(|| change(options, |options| options.replicas(replicas)))
}

/// A setting, named and written as for `tidelog topic create --set`, such as "max_age" and "7d".
/// The value "default" takes one back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_topic_options_set(
    options: Option<&mut tidelog_topic_options>,
    name: *const c_char,
    value: *const c_char,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for strings.
        let (name, value) = unsafe { (text(name, "name")?, text(value, "value")?) };
        change(options, |options| options.set(name, value))
    })
}

/// Frees the options.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_options_free(options: Option<Box<tidelog_topic_options>>) {
    release(options);
}

/// Makes a topic in the cluster of `log`, and opens it once every partition takes appends.
/// `options` may be NULL. If there is a topic of this name, it is TIDELOG_CONFLICT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_create_topic(
    log: Option<&tidelog_log>,
    name: *const c_char,
    options: Option<&tidelog_topic_options>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        // SAFETY: the header asks for a string.
        let (out, name) = (out?, unsafe { text(name, "name") }?);
        let options = options.map(|options| options.0.clone()).unwrap_or_default();
        *out = Some(tidelog_topic::boxed(cluster(log)?.create_topic(name, &options)?));
        Ok(())
    })
}

/// Opens a topic in the cluster of `log`. If there is none of this name, it is TIDELOG_NOT_A_LOG.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_open_topic(
    log: Option<&tidelog_log>,
    name: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        // SAFETY: the header asks for a string.
        let (out, name) = (out?, unsafe { text(name, "name") }?);
        *out = Some(tidelog_topic::boxed(cluster(log)?.topic(name)?));
        Ok(())
    })
}

/// Changes a topic's settings or replicas, or adds partitions and waits until they take appends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_alter_topic(
    log: Option<&tidelog_log>,
    name: *const c_char,
    options: Option<&tidelog_topic_options>,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for a string.
        let name = unsafe { text(name, "name") }?;
        cluster(log)?.alter_topic(name, &given(options, "options")?.0).map(drop)
    })
}

/// Deletes a topic with all its entries and cursors. Its handles then give TIDELOG_NOT_A_LOG.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_delete_topic(
    log: Option<&tidelog_log>,
    name: *const c_char,
) -> tidelog_status {
    // SAFETY: the header asks for a string.
    guard(|| cluster(log)?.delete_topic(unsafe { text(name, "name") }?))
}

/// A partition that has come back from a bucket. Only the library makes these, and later versions may add
/// fields at the end.
#[repr(C)]
pub struct tidelog_restored_partition {
    pub topic: *const c_char,
    pub partition: u32,
    /// As many as before, or all nodes if there are fewer now.
    pub replicas: u32,
    pub first_offset: u64,
    /// Where the bucket ended. Entries that were acknowledged from here on are lost.
    pub next_offset: u64,
}

/// What a restore has brought back. Free it with tidelog_restored_list_free.
pub struct tidelog_restored_list(Rows<tidelog_restored_partition>);

/// Brings back the topics in `bucket`, which the cluster must have been started with, and waits
/// until they take appends. Whichever cluster has published there before can do so no more. If it
/// fails, call it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_restore(
    log: Option<&tidelog_log>,
    bucket: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_restored_list>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        // SAFETY: the header asks for a string.
        let (out, bucket) = (out?, unsafe { text(bucket, "bucket") }?);
        let rows =
            Rows::new(&cluster(log)?.restore(bucket)?, |it, kept| tidelog_restored_partition {
                topic: kept.text(&it.topic),
                partition: it.partition,
                replicas: it.replicas,
                first_offset: it.first_offset.0,
                next_offset: it.next_offset.0,
            });
        *out = Some(Box::new(tidelog_restored_list(rows)));
        Ok(())
    })
}

/// The next partition, or TIDELOG_NONE after the last. It lives as long as the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_restored_list_next(
    list: Option<&mut tidelog_restored_list>,
    out: Option<&mut MaybeUninit<*const tidelog_restored_partition>>,
) -> tidelog_status {
    Rows::next(list.map(|it| &mut it.0), out)
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_restored_list_free(list: Option<Box<tidelog_restored_list>>) {
    release(list);
}

/// A topic in a list. Only the library makes these, and later versions may add
/// fields at the end.
#[repr(C)]
pub struct tidelog_topic_summary {
    pub name: *const c_char,
    pub partitions: u32,
    pub replicas: u32,
}

/// A cluster's topics at one moment, in order of name. Free it with tidelog_topic_list_free.
pub struct tidelog_topic_list(Rows<tidelog_topic_summary>);

/// Lists every topic that this client may use.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topics(
    log: Option<&tidelog_log>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic_list>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, topics) = (out?, cluster(log)?.topics()?);
        let rows = Rows::new(&topics, |it, kept| tidelog_topic_summary {
            name: kept.text(&it.name),
            partitions: it.partitions,
            replicas: it.replicas,
        });
        *out = Some(Box::new(tidelog_topic_list(rows)));
        Ok(())
    })
}

/// The next topic, or TIDELOG_NONE after the last. It lives as long as the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_list_next(
    list: Option<&mut tidelog_topic_list>,
    out: Option<&mut MaybeUninit<*const tidelog_topic_summary>>,
) -> tidelog_status {
    Rows::next(list.map(|it| &mut it.0), out)
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_list_free(list: Option<Box<tidelog_topic_list>>) {
    release(list);
}
