//! The certificates in use, and their renewal.
//!
//! The files are read again for every new connection, so a renewed certificate needs no restart.
//! While they are unusable, halfway through being replaced for example, the last good set stays.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use log_segment::{Error, Result};
use parking_lot::Mutex;
use rustls::pki_types::{ServerName, UnixTime};

use super::Security;
use super::certificates::{Certificates, read, show_time};
use crate::runtime::unblock;

/// A new connection waits this long for the files, and then goes on with the set in use.
const READ_PATIENCE: Duration = Duration::from_secs(2);
/// How often a node looks at the files while nobody connects.
const POLL_EVERY: Duration = Duration::from_secs(2);
/// Warnings begin this many seconds before expiry, or in the last quarter of a shorter life.
const WARN_AHEAD: u64 = 30 * 24 * 3600;
const WARN_EVERY: u64 = 3600;

fn now() -> u64 {
    UnixTime::now().as_secs()
}

#[derive(Debug)]
struct State {
    in_use: Arc<Certificates>,
    /// Why the files, as they were last read, are not in use.
    refusal: Option<String>,
    /// The host at which others reach us, if we are a node.
    host: Option<ServerName<'static>>,
    /// When the end of `in_use` was last logged, and whether it had come by then.
    warned: Option<(u64, bool)>,
}

#[derive(Debug)]
struct Loaded {
    files: [PathBuf; 3],
    state: Mutex<State>,
    /// Held while the files are read, so that a hung disk ties up one thread and no more.
    reading: Arc<tokio::sync::Mutex<()>>,
}

/// A [`Security`] with its files loaded.
#[derive(Debug)]
pub(crate) struct Credentials {
    tls: Option<Arc<Loaded>>,
    insecure: bool,
}

impl Loaded {
    /// Puts what the files hold to use, if it is new and good. Blocks.
    fn reload(&self) -> Result<()> {
        let (old, host) = {
            let state = self.state.lock();
            (state.in_use.clone(), state.host.clone())
        };
        let renewed = read(&self.files).and_then(|pem| {
            if pem == old.pem {
                return Ok(None);
            }
            let new = Certificates::parse(&self.files, pem, now())?;
            new.check_replaces(&old, host.as_ref()).map(|()| Some(Arc::new(new)))
        });
        let refusal = renewed.as_ref().err().map(Error::to_string);
        let before = std::mem::replace(&mut self.state.lock().refusal, refusal.clone());
        if let Some(cause) = refusal.filter(|cause| before.as_ref() != Some(cause)) {
            tracing::warn!("keeping the TLS certificates loaded before: {cause}");
        }
        if let Some(new) = renewed? {
            tracing::info!(
                "loaded new TLS certificates, valid until {}",
                show_time(*new.valid.end())
            );
            let mut state = self.state.lock();
            (state.in_use, state.warned) = (new, None);
        }
        Ok(())
    }

    fn warn_of_expiry(&self) {
        let (mut state, now) = (self.state.lock(), now());
        let (from, until) = state.in_use.valid.clone().into_inner();
        let (is_near, has_expired) =
            (until.saturating_sub(now) <= WARN_AHEAD.min((until - from) / 4), now > until);
        let is_news = |(at, had_expired)| now >= at + WARN_EVERY || had_expired != has_expired;
        if is_near && state.warned.is_none_or(is_news) {
            state.warned = Some((now, has_expired));
            drop(state);
            tracing::warn!("{}", self.describe_expiry(until, has_expired));
        }
    }

    fn describe_expiry(&self, until: u64, has_expired: bool) -> String {
        let verb = if has_expired { "expired" } else { "expires" };
        format!(
            "the TLS certificate in use {verb} at {}: renew {:?}",
            show_time(until),
            self.files[1]
        )
    }
}

impl Credentials {
    /// Reads the files, if there are any. Blocks.
    pub fn load(security: &Security) -> Result<Arc<Self>> {
        let load = |files: &[PathBuf; 3]| -> Result<_> {
            let in_use = Arc::new(Certificates::parse(files, read(files)?, now())?);
            let state = Mutex::new(State { in_use, refusal: None, host: None, warned: None });
            Ok(Arc::new(Loaded { files: files.clone(), state, reading: Arc::default() }))
        };
        let tls = security.files.as_ref().map(load).transpose()?;
        Ok(Arc::new(Self { tls, insecure: security.insecure }))
    }

    pub fn loopback_only(&self) -> bool {
        self.tls.is_none() && !self.insecure
    }

    /// What the files hold now if that is good, or `None` without TLS.
    pub async fn certificates(&self) -> Option<Arc<Certificates>> {
        let tls = self.tls.as_ref()?;
        let _ = tokio::time::timeout(READ_PATIENCE, self.reload()).await;
        tls.warn_of_expiry();
        Some(tls.state.lock().in_use.clone())
    }

    /// Reads the files again, and says why if they are not put to use.
    pub async fn reload(&self) -> Result<()> {
        let Some(tls) = self.tls.clone() else { return Ok(()) };
        let turn = tls.reading.clone().lock_owned().await;
        unblock(move || {
            let _turn = turn;
            tls.reload()
        })
        .await
    }

    /// From now on, a renewed certificate must be fit for the node that others reach at `address`.
    /// The future keeps the set in use and its warnings current, and never ends if there is TLS.
    pub fn renew_for_node(self: Arc<Self>, address: &str) -> impl Future<Output = ()> + use<> {
        if let Some(tls) = &self.tls {
            let host = crate::net::address::host(address).ok();
            tls.state.lock().host = host.and_then(|host| host.to_owned().try_into().ok());
        }
        async move {
            while self.certificates().await.is_some() {
                tokio::time::sleep(POLL_EVERY).await;
            }
        }
    }

    /// The seconds that the certificate in use has left, which are negative once it has expired.
    pub fn seconds_left(&self) -> Option<i64> {
        let until = *self.tls.as_ref()?.state.lock().in_use.valid.end();
        Some(i64::try_from(until).unwrap_or(i64::MAX) - now().cast_signed())
    }

    /// Why the files were refused when they were last read. A restart might not get past them.
    pub fn refusal(&self) -> Option<String> {
        self.tls.as_ref()?.state.lock().refusal.clone()
    }

    /// Says so if the certificate in use has expired, so that no new connection can be made.
    pub fn expired(&self) -> Option<String> {
        let tls = self.tls.as_ref()?;
        let until = *tls.state.lock().in_use.valid.end();
        (now() > until).then(|| tls.describe_expiry(until, true))
    }
}
