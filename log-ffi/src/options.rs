//! Options by number, so that new ones never change a struct.

use std::ffi::c_char;
use std::path::PathBuf;
use std::time::Duration;

use tidelog::local::{Compaction, Options, ReadMode, SyncMode};
use tidelog::{Compression, Limits, Result, Retention};

use crate::pointer::{given, path, text};
use crate::status::{guard, invalid, release, tidelog_status};

/// Names an option. Switches take 0 or 1. Those below 100 are for tidelog_open, and the others
/// for tidelog_connect; each refuses the other's.
pub type tidelog_option = u32;

/// Takes no lock, changes nothing but cursors, and follows a writer in any process. Default 0.
pub const TIDELOG_OPTION_READ_ONLY: tidelog_option = 1;
/// Makes the log and its directory if there is none. Default 1.
pub const TIDELOG_OPTION_CREATE: tidelog_option = 2;
/// How long to wait for another writer to let go. Default 0.
pub const TIDELOG_OPTION_LOCK_TIMEOUT_MS: tidelog_option = 3;
/// The size at which a segment is sealed. Default 1 GiB, 64 MiB with COMPRESSION, or a quarter of
/// MAX_BYTES.
pub const TIDELOG_OPTION_SEGMENT_BYTES: tidelog_option = 4;
/// The age at which a segment is sealed. Default a week, or MAX_AGE_MS if that is less.
pub const TIDELOG_OPTION_SEGMENT_AGE_MS: tidelog_option = 5;
/// With 0, the default, an append is durable on return. Otherwise it returns at once, and a crash
/// can lose it until a sync follows within this time; with TIDELOG_FOREVER, until you sync.
pub const TIDELOG_OPTION_SYNC_INTERVAL_MS: tidelog_option = 6;
/// Reads by copying. By default files are mapped, and a disk error under a map is a SIGBUS.
pub const TIDELOG_OPTION_PREAD: tidelog_option = 7;
/// Drops the oldest segments while the log is larger than this. Default: no limit.
pub const TIDELOG_OPTION_MAX_BYTES: tidelog_option = 8;
/// Drops segments that are older than this. Default: no limit.
pub const TIDELOG_OPTION_MAX_AGE_MS: tidelog_option = 9;
/// Drops segments that are below the newest checkpoint and every cursor. Default 0.
pub const TIDELOG_OPTION_DROP_APPLIED: tidelog_option = 10;
/// Lets MAX_BYTES and MAX_AGE_MS drop entries that a cursor has not reached. Default 0.
pub const TIDELOG_OPTION_PASS_CURSORS: tidelog_option = 11;
/// Compacts in the background, keeping the newest entry of each key. Default 0.
pub const TIDELOG_OPTION_COMPACT: tidelog_option = 12;
/// How long a tombstone stays. Needs COMPACT. Default one day.
pub const TIDELOG_OPTION_TOMBSTONE_GRACE_MS: tidelog_option = 13;
/// The largest entry. Default 16 MiB.
pub const TIDELOG_OPTION_ENTRY_BYTES: tidelog_option = 14;
/// The largest batch. Default 64 MiB.
pub const TIDELOG_OPTION_BATCH_BYTES: tidelog_option = 15;
/// The largest key. Default 64 KiB.
pub const TIDELOG_OPTION_KEY_BYTES: tidelog_option = 16;
/// How many producers the log remembers. Default 4096.
pub const TIDELOG_OPTION_MAX_PRODUCERS: tidelog_option = 17;
/// How much may wait to be written before a submit blocks. Default 8 MiB.
pub const TIDELOG_OPTION_QUEUE_BYTES: tidelog_option = 18;
/// One of the TIDELOG_COMPRESSION values. A log compresses its batches, packs its sealed segments,
/// and remembers the setting. Default: what it remembers, and none for a new one.
pub const TIDELOG_OPTION_COMPRESSION: tidelog_option = 19;
/// With a bucket, drops the oldest segments from the disk while all take more than this. They stay
/// part of the log. Default: no limit.
pub const TIDELOG_OPTION_LOCAL_BYTES: tidelog_option = 20;
/// The same, for segments that are older than this.
pub const TIDELOG_OPTION_LOCAL_AGE_MS: tidelog_option = 21;
/// With a bucket, how long an entry waits at most before its upload starts. Default 10 s.
pub const TIDELOG_OPTION_UPLOAD_INTERVAL_MS: tidelog_option = 22;
/// How long one call to a cluster keeps trying, across failovers. Default 30 s.
pub const TIDELOG_OPTION_TIMEOUT_MS: tidelog_option = 100;
/// Allows a connection without TLS beyond loopback. Default 0, or TIDELOG_INSECURE in the
/// environment.
pub const TIDELOG_OPTION_INSECURE: tidelog_option = 101;
/// Once an append to a cluster has failed, sends no later one. Default 0.
pub const TIDELOG_OPTION_STOP_ON_ERROR: tidelog_option = 102;
/// One of the TIDELOG_COMPRESSION values, for this client's batches to topics. Default: as each
/// topic is set to.
pub const TIDELOG_OPTION_CLIENT_COMPRESSION: tidelog_option = 103;

/// No compression.
pub const TIDELOG_COMPRESSION_NONE: u64 = 0;
/// The fastest compression.
pub const TIDELOG_COMPRESSION_LZ4: u64 = 3;
/// The compression that makes the least bytes.
pub const TIDELOG_COMPRESSION_ZSTD: u64 = 4;

/// In place of a time in milliseconds: no limit.
pub const TIDELOG_FOREVER: u64 = 0xFFFF_FFFF_FFFF_FFFF;

#[derive(Clone, Default)]
struct LocalOptions {
    store: Options,
    limits: Limits,
    retention: Retention,
    compact: bool,
    tombstone_grace: Option<Duration>,
}

#[derive(Clone, Default)]
struct ClusterOptions {
    timeout: Option<Duration>,
    tls: Option<[Option<PathBuf>; 3]>,
    insecure: Option<bool>,
    stop_on_error: bool,
    compression: Option<Compression>,
}

/// How to open a log or connect to one. Free it with tidelog_options_free, as soon as you like.
#[derive(Default)]
pub struct tidelog_options {
    local: Option<LocalOptions>,
    cluster: Option<ClusterOptions>,
}

fn switch(option: tidelog_option, value: u64) -> Result<bool> {
    match value {
        0 | 1 => Ok(value == 1),
        _ => Err(invalid(format!("option {option} is a switch: give 0 or 1, not {value}"))),
    }
}

fn codec(value: u64) -> Result<Compression> {
    match value {
        TIDELOG_COMPRESSION_NONE => Ok(Compression::None),
        TIDELOG_COMPRESSION_LZ4 => Ok(Compression::Lz4),
        TIDELOG_COMPRESSION_ZSTD => Ok(Compression::Zstd),
        _ => Err(invalid(format!("{value} is none of the TIDELOG_COMPRESSION values"))),
    }
}

impl LocalOptions {
    fn with(mut self, option: tidelog_option, value: u64) -> Result<Self> {
        let (time, on) = (Duration::from_millis(value), || switch(option, value));
        let size = usize::try_from(value).unwrap_or(usize::MAX);
        let store = self.store.clone();
        match option {
            TIDELOG_OPTION_READ_ONLY => self.store = store.read_only(on()?),
            TIDELOG_OPTION_CREATE => self.store = store.create(on()?),
            TIDELOG_OPTION_LOCK_TIMEOUT_MS => self.store = store.lock_timeout(time),
            TIDELOG_OPTION_SEGMENT_BYTES => self.store = store.segment_bytes(value),
            TIDELOG_OPTION_SEGMENT_AGE_MS => self.store = store.segment_age(time),
            TIDELOG_OPTION_SYNC_INTERVAL_MS => {
                self.store = store.sync_mode(match value {
                    0 => SyncMode::Always,
                    TIDELOG_FOREVER => SyncMode::Manual,
                    _ => SyncMode::Interval(time),
                });
            }
            TIDELOG_OPTION_PREAD => {
                self.store = store.read_mode(if on()? { ReadMode::Pread } else { ReadMode::Map });
            }
            TIDELOG_OPTION_MAX_BYTES => self.retention.max_bytes = Some(value),
            TIDELOG_OPTION_MAX_AGE_MS => self.retention.max_age = Some(time),
            TIDELOG_OPTION_DROP_APPLIED => self.retention.drop_applied = on()?,
            TIDELOG_OPTION_PASS_CURSORS => self.retention.pass_cursors = on()?,
            TIDELOG_OPTION_COMPACT => self.compact = on()?,
            TIDELOG_OPTION_TOMBSTONE_GRACE_MS => self.tombstone_grace = Some(time),
            TIDELOG_OPTION_ENTRY_BYTES => self.limits.entry_bytes = size,
            TIDELOG_OPTION_BATCH_BYTES => self.limits.batch_bytes = size,
            TIDELOG_OPTION_KEY_BYTES => self.limits.key_bytes = size,
            TIDELOG_OPTION_MAX_PRODUCERS => self.store = store.max_producers(size),
            TIDELOG_OPTION_QUEUE_BYTES => self.store = store.queue_bytes(size),
            TIDELOG_OPTION_COMPRESSION => self.store = store.compression(codec(value)?),
            TIDELOG_OPTION_LOCAL_BYTES => self.store = store.local_bytes(value),
            TIDELOG_OPTION_LOCAL_AGE_MS => self.store = store.local_age(time),
            TIDELOG_OPTION_UPLOAD_INTERVAL_MS => self.store = store.upload_interval(time),
            _ => return Err(invalid(format!("there is no option {option} in this version"))),
        }
        Ok(self)
    }
}

impl tidelog_options {
    fn set(&mut self, option: tidelog_option, value: u64) -> Result<()> {
        let mut cluster = self.cluster.clone().unwrap_or_default();
        match option {
            TIDELOG_OPTION_TIMEOUT_MS => cluster.timeout = Some(Duration::from_millis(value)),
            TIDELOG_OPTION_INSECURE => cluster.insecure = Some(switch(option, value)?),
            TIDELOG_OPTION_STOP_ON_ERROR => cluster.stop_on_error = switch(option, value)?,
            TIDELOG_OPTION_CLIENT_COMPRESSION => cluster.compression = Some(codec(value)?),
            _ => {
                self.local = Some(self.local.clone().unwrap_or_default().with(option, value)?);
                return Ok(());
            }
        }
        self.cluster = Some(cluster);
        Ok(())
    }

    pub(crate) fn for_open(&self) -> Result<Options> {
        if self.cluster.is_some() {
            return Err(invalid("TLS and the options from 100 up are for tidelog_connect only"));
        }
        let local = self.local.clone().unwrap_or_default();
        let options = local.store.limits(local.limits).retention(local.retention);
        match (local.compact, local.tombstone_grace) {
            (true, Some(grace)) => Ok(options.compaction(Compaction::new().tombstone_grace(grace))),
            (true, None) => Ok(options.compaction(Compaction::new())),
            (false, Some(_)) => Err(invalid("a tombstone grace needs TIDELOG_OPTION_COMPACT")),
            (false, None) => Ok(options),
        }
    }

    #[cfg(feature = "replication")]
    pub(crate) fn for_connect(&self) -> Result<tidelog::cluster::ClientOptions> {
        if self.local.is_some() {
            return Err(invalid("the options below 100 are for tidelog_open only"));
        }
        let cluster = self.cluster.clone().unwrap_or_default();
        let [ca, cert, key] = cluster.tls.unwrap_or_else(crate::environment::tls);
        let insecure = cluster.insecure.unwrap_or_else(crate::environment::insecure);
        let options = tidelog::cluster::ClientOptions::new()
            .security(tidelog::cluster::Security::from_settings(ca, cert, key, insecure)?)
            .stop_on_error(cluster.stop_on_error);
        let options = cluster
            .compression
            .into_iter()
            .fold(options, tidelog::cluster::ClientOptions::compression);
        Ok(cluster.timeout.into_iter().fold(options, tidelog::cluster::ClientOptions::timeout))
    }
}

/// The defaults: every append is durable, and nothing is ever deleted. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_options_new() -> Box<tidelog_options> {
    Box::default()
}

/// Sets one option. An unknown one is TIDELOG_INVALID_INPUT, and changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_options_set(
    options: Option<&mut tidelog_options>,
    option: tidelog_option,
    value: u64,
) -> tidelog_status {
    guard(|| given(options, "options")?.set(option, value))
}

/// Has tidelog_connect use mutual TLS, with the paths of three PEM files. Without this call it takes
/// them from TIDELOG_TLS_CA, TIDELOG_TLS_CERT and TIDELOG_TLS_KEY in the environment, if set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_options_set_tls(
    options: Option<&mut tidelog_options>,
    tls_ca: *const c_char,
    tls_cert: *const c_char,
    tls_key: *const c_char,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for strings.
        let files = unsafe {
            [path(tls_ca, "tls_ca")?, path(tls_cert, "tls_cert")?, path(tls_key, "tls_key")?]
        };
        let cluster = given(options, "options")?.cluster.get_or_insert_default();
        cluster.tls = Some(files.map(|file| Some(file.to_owned())));
        Ok(())
    })
}

/// Has tidelog_open keep the log's history at "s3://BUCKET/PREFIX" or "file:///PATH" too. S3's
/// endpoint and credentials come from the AWS_* variables. The log remembers its bucket, with
/// LOCAL_BYTES, LOCAL_AGE_MS and UPLOAD_INTERVAL_MS; "" takes it away.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_options_set_bucket(
    options: Option<&mut tidelog_options>,
    url: *const c_char,
) -> tidelog_status {
    guard(|| {
        // SAFETY: the header asks for a string.
        let url = unsafe { text(url, "url") }?;
        let local = given(options, "options")?.local.get_or_insert_default();
        local.store = local.store.clone().bucket(url);
        Ok(())
    })
}

/// Frees the options.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_options_free(options: Option<Box<tidelog_options>>) {
    release(options);
}
