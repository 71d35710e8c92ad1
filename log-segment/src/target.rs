//! Tells a directory from a cluster's address that lacks its scheme, or has a wrong one.
//!
//! Such a name would otherwise become a directory full of entries that nobody replicates.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use crate::disk::OsDisk;
use crate::segments::log_id;
use crate::{Error, Result};

/// Whether `target` is a cluster's URL, `tidelog://...`, rather than a directory.
pub fn is_url(target: &str) -> bool {
    target.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("tidelog"))
}

/// Whether `target` is a bucket's URL, `s3://...` or `file://...`.
pub fn is_bucket_url(target: &str) -> bool {
    let is_known = |scheme: &str| ["s3", "file"].iter().any(|it| scheme.eq_ignore_ascii_case(it));
    target.split_once("://").is_some_and(|(scheme, _)| is_known(scheme))
}

/// Whether `text` ends in a port, or is a host that could hardly be anything else.
fn is_address(text: &str) -> bool {
    let is_host = |host: &str| host == "localhost" || host.parse::<IpAddr>().is_ok();
    let is_number = |port: &str| !port.is_empty() && port.bytes().all(|b| b.is_ascii_digit());
    let has_port = text.rsplit_once(':').is_some_and(|(host, port)| {
        // Backups are often named after the time of day, as in `copy-08:30`.
        let is_clock = port.len() == 2 && port < "60" && host.ends_with(|c: char| c.is_numeric());
        is_number(port) && (is_host(host) || !is_clock)
    });
    has_port || is_host(text)
}

fn resembles_cluster(text: &str) -> bool {
    if text.starts_with("./") || text.starts_with("../") {
        return false;
    }
    let (first, rest) = text.split_once('/').unwrap_or((text, ""));
    let has_scheme = (first.ends_with(':') && text.contains('/'))
        || first.to_ascii_lowercase().starts_with("tidelog:");
    // In `tidelog//host:7001` and `//host:7001` the addresses follow two slashes.
    let addresses = rest.strip_prefix('/').and_then(|rest| rest.split('/').next());
    let mut parts = addresses.into_iter().chain([first]).flat_map(|list| list.split(','));
    has_scheme || parts.any(|part| is_address(part.trim()))
}

/// Refuses a `dir` that was probably meant as a cluster, unless it already holds a log. Call it on
/// a name that a person has typed, before opening it. A name that starts with `./` always passes.
pub fn check_directory(dir: &Path) -> Result<()> {
    let text = dir.to_string_lossy();
    if is_bucket_url(&text) {
        return Err(Error::invalid("that is a bucket, and a directory is needed here"));
    }
    if is_url(&text) {
        return Err(Error::invalid(format!(
            "{text:?} is not a directory, and one is needed here: give a log's or a node's"
        )));
    }
    let holds_log = || dir.is_dir() && !matches!(log_id(Arc::new(OsDisk), dir), Ok(None));
    if !resembles_cluster(&text) || holds_log() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{text:?} looks like a network address, not a directory: a cluster is written \
         tidelog://HOST:PORT[,HOST:PORT...], and a directory of this name {:?}",
        format!("./{text}")
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_wrong_schemes_are_told_from_directories() {
        for text in [
            "127.0.0.1:7001",
            "10.0.0.1:22",
            "127.0.0.1",
            "localhost",
            ":7001",
            "[::1]:7001",
            "a.test:7001/",
            "a.test:7001/orders",
            "a:7001,b:7002",
            "a:7001, b",
            "1=a:7001",
            "tidlog://a",
            "https://a",
            "Tidelog:a",
            "tidelog:/a:7001",
            "tidelog//a:7001",
            "//a:7001",
            " tidelog://a:7001",
        ] {
            assert!(resembles_cluster(text), "{text}");
        }
        for text in [
            "orders",
            "a.test",
            "a,b",
            "a:b",
            "./a:7001",
            "../a://b",
            "/var/lib/a:7001",
            "data/a:7001",
            "data//1",
            "copy-08:30",
            "copy-2026-01-31T08:00:00+05:00",
        ] {
            assert!(!resembles_cluster(text), "{text}");
        }
    }
}
