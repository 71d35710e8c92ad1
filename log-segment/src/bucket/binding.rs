//! Gives a log its bucket, which it remembers from then on.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{OpenTier, Owner, Published};
use crate::disk::Access;
use crate::format::{Binding, Edit, LogKind, MARKS, Splice};
use crate::log::Log;
use crate::segments::{LogState, Segments};
use crate::{Error, ErrorKind, Result};

/// The part of [`Options`](crate::Options) that concerns a bucket.
#[derive(Clone, Default)]
pub(crate) struct BucketOptions {
    /// The bucket that the caller has named, or an empty text for none.
    pub named: Option<String>,
    /// Once a writer has opened the log, these are filled in from what that remembers.
    pub is_bound: bool,
    pub local_bytes: Option<u64>,
    pub local_age: Option<Duration>,
    pub upload_interval: Option<Duration>,
    pub open_tier: Option<OpenTier>,
}

/// Leaves out the URL, which is not yet known to hold no password.
impl fmt::Debug for BucketOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.local_bytes, self.local_age, self.upload_interval).fmt(f)
    }
}

impl BucketOptions {
    /// Whoever names a bucket gives its limits too. Otherwise those that are not given stay.
    pub fn with_remembered(mut self, remembered: Option<&Binding>) -> Self {
        if let (None, Some(old)) = (&self.named, remembered) {
            self.local_bytes = self.local_bytes.or(old.local_bytes);
            self.local_age = self.local_age.or(old.local_age);
            self.upload_interval = self.upload_interval.or(old.upload_interval);
        }
        self.is_bound = self.named.as_ref().map_or(remembered.is_some(), |url| !url.is_empty());
        self
    }

    /// Checks what can be said of a log that is yet to be made, or has no bucket.
    pub fn check_unbound(&self) -> Result<()> {
        match self.named.as_deref() {
            Some(url) if !url.is_empty() => self.open(url).map(drop),
            _ if self.local_bytes.is_some()
                || self.local_age.or(self.upload_interval).is_some() =>
            {
                Err(Error::invalid("local_bytes, local_age and upload_interval need a bucket"))
            }
            _ => Ok(()),
        }
    }

    pub fn open(&self, url: &str) -> Result<Arc<dyn super::Tier>> {
        let lacking = || {
            let message = "this needs the log's bucket: start a node with --bucket, and in Rust \
                           open a log through the crate `tidelog`, with its feature `bucket`";
            Error::new(ErrorKind::Unsupported, message)
        };
        self.open_tier.as_ref().ok_or_else(lacking)?(url)
    }
}

/// Tells a directory from its copies, and stays when it is renamed or mounted elsewhere.
pub(super) fn home(segments: &Segments) -> Result<u64> {
    let marks = segments.dir.open(MARKS, Access::Read)?;
    Ok(marks.and_then(|file| file.raw.identity()).map_or(0, |[_, inode, _]| inode))
}

/// Stores the bucket and the limits that a writer has been opened with. A local log first claims a
/// bucket that has been named, so that a wrong one is refused at once.
pub(crate) fn attach(log: &Log) -> Result<()> {
    let (segments, appender) = (&*log.store.segments, log.store.appender()?);
    let (options, head) = (&segments.options.bucket, segments.state().layout.head.clone());
    let old = head.bucket.as_deref();
    let (url, home) = match (options.named.as_deref(), old) {
        (None | Some(""), None) => return Ok(()),
        (Some(""), Some(_)) => return appender.manifest.commit(detach),
        (None, Some(old)) => (&*old.url, old.home),
        (Some(url), _) => (url, Some(home(segments)?)),
    };
    let mut earlier = None;
    if options.named.is_some() && head.kind != LogKind::Replica {
        let is_new = old.is_none_or(|old| old.url != url || old.home.is_none());
        let claimed = segments.tier_at(url)?.with_claim(log, Owner::default(), &mut |claim| {
            let is_longer = |it: &Arc<Published>| {
                it.offsets().start < head.first_offset && !it.offsets().is_empty()
            };
            let may_adopt = is_new && head.evicted_from.is_none();
            earlier = Some(claim.published()).filter(|it| may_adopt && is_longer(it));
            Ok(())
        });
        match claimed {
            // An outage must not keep a log from taking appends.
            Err(error) if !is_new && is_passing(&error) => tracing::warn!("{error}"),
            claimed => claimed?,
        }
    }
    let BucketOptions { local_bytes, local_age, upload_interval, .. } = *options;
    let new = Binding { url: url.into(), home, local_bytes, local_age, upload_interval };
    if old == Some(&new) {
        return Ok(());
    }
    appender.manifest.commit(|state, edit| {
        edit.head.bucket = Some(new.into());
        earlier.map_or(Ok(()), |published| adopt(state, edit, &published))
    })
}

pub(super) fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Io | ErrorKind::Full)
}

fn detach(state: &LogState, edit: &mut Edit) -> Result<()> {
    if let Some(from) = state.layout.head.evicted_from {
        let end = state.first_offset();
        return Err(Error::conflict(format!(
            "only the bucket has the entries {from}..{end}: trim them before the log leaves it"
        )));
    }
    edit.head.bucket = None;
    Ok(())
}

/// Makes the older entries that a bucket has part of the log. They would otherwise count as trimmed,
/// and be deleted. A log forgets them when its manifest is rebuilt.
pub(super) fn adopt(state: &LogState, edit: &mut Edit, published: &Published) -> Result<()> {
    let (joint, own) = (state.start(), &state.layout.history.0);
    if published.offsets().end < joint {
        let end = published.offsets().end;
        let way_out = match state.layout.head.kind {
            LogKind::Replica => "save what it has with `tidelog backup`, and trim the log to there",
            _ => "choose another prefix",
        };
        return Err(Error::conflict(format!(
            "the bucket ends at {end}, and the log starts only at {joint}: {way_out}"
        )));
    }
    let mut epochs = published.summary.epochs().to_vec();
    epochs.retain(|start| start.offset < joint);
    let last = epochs.last().map(|start| start.epoch);
    let later = own.iter().filter(|start| Some(start.epoch) > last);
    epochs.extend(later.map(|it| log_core::Position::new(it.epoch, it.offset.max(joint))));
    edit.epochs = Splice::new(0..own.len(), epochs);
    edit.head.evicted_from = Some(published.offsets().start);
    Ok(())
}
