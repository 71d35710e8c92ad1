//! A cluster's topics: making, opening, changing, deleting and listing them.

use std::ffi::{CString, c_char};
use std::mem::{MaybeUninit, take};

use tidelog::cluster::blocking::Client;
use tidelog::{Result, TopicOptions};

use crate::log::{opened, tidelog_log};
use crate::pointer::{cleared, given, put, text};
use crate::status::{c_text, guard, guard_some, invalid, release, tidelog_status};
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

/// Brings back the topics in `bucket`, which the cluster must have been started with, and waits
/// until they take appends. Whichever cluster has published there before can do so no more. It gives
/// the number of `partitions`, each of which ends where the bucket did. If it fails, call it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_restore(
    log: Option<&tidelog_log>,
    bucket: *const c_char,
    partitions: Option<&mut MaybeUninit<u64>>,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for a string.
        let restored = cluster(log)?.restore(unsafe { text(bucket, "bucket") }?)?;
        put(partitions, restored.len() as u64);
        Ok(())
    })
}

/// A cluster's topics at one moment, in order of name. Free it with tidelog_topic_list_free.
pub struct tidelog_topic_list {
    /// Each with its partitions and replicas.
    topics: Vec<(CString, u32, u32)>,
    next: usize,
}

/// Lists every topic that this client may use.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topics(
    log: Option<&tidelog_log>,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_topic_list>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        let (out, topics) = (out?, cluster(log)?.topics()?);
        let topics =
            topics.iter().map(|it| (c_text(&it.name), it.partitions, it.replicas)).collect();
        *out = Some(Box::new(tidelog_topic_list { topics, next: 0 }));
        Ok(())
    })
}

/// The next topic, or TIDELOG_NONE after the last. `name` lives as long as the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_list_next(
    list: Option<&mut tidelog_topic_list>,
    name: Option<&mut MaybeUninit<*const c_char>>,
    partitions: Option<&mut MaybeUninit<u32>>,
    replicas: Option<&mut MaybeUninit<u32>>,
) -> tidelog_status {
    guard_some(|| {
        let list = given(list, "list")?;
        Ok(list.topics.get(list.next).map(|topic| {
            list.next += 1;
            put(name, topic.0.as_ptr());
            put(partitions, topic.1);
            put(replicas, topic.2);
        }))
    })
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_topic_list_free(list: Option<Box<tidelog_topic_list>>) {
    release(list);
}
