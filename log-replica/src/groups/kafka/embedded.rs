//! Reads the start of what classic consumers put into their metadata and assignments.
//!
//! The protocol passes those bytes on untouched. But rights, expiry and `drop_applied` go by the
//! topics that a group reads, and an operator wants to see who owns a partition.

use std::collections::BTreeSet;

use super::limits::MAX_TOPICS;
use crate::topics::admin::check_name;

/// The protocol type whose bytes have this layout.
pub const CONSUMER: &str = "consumer";

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

fn count(bytes: &mut &[u8]) -> Option<u32> {
    u32::try_from(i32::from_be_bytes(take(bytes)?)).ok()
}

fn string<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    let length = usize::from(u16::from_be_bytes(take(bytes)?));
    str::from_utf8(bytes.split_off(..length)?).ok()
}

/// Adds the topics of a subscription, as far as it can be read. It stops just past the limit.
pub fn add_topics(mut metadata: &[u8], topics: &mut BTreeSet<String>) -> Option<()> {
    let _version: [u8; 2] = take(&mut metadata)?;
    for _ in 0..count(&mut metadata)? {
        let name = string(&mut metadata)?;
        if topics.len() <= MAX_TOPICS && check_name(name).is_ok() {
            topics.insert(name.into());
        }
    }
    Some(())
}

/// Visits the partitions of an assignment, as far as it can be read.
pub fn visit_partitions(mut assignment: &[u8], mut visit: impl FnMut(&str, u32)) -> Option<()> {
    let _version: [u8; 2] = take(&mut assignment)?;
    for _ in 0..count(&mut assignment)? {
        let name = string(&mut assignment)?;
        for _ in 0..count(&mut assignment)? {
            visit(name, count(&mut assignment)?);
        }
    }
    Some(())
}
