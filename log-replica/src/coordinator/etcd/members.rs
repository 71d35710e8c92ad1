//! The connections to etcd's members, made anew when a certificate or the password changes.
//!
//! etcd-client takes certificates and the password once, when a client is made, and reconnects
//! with those for ever. So a client is replaced as soon as its files hold something else.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};
use log_segment::{Error, ErrorKind, Result};
use tokio::sync::{Mutex, watch};

use crate::config::{EtcdAccess, Password};
use crate::net::address;
use crate::net::tls::{self, Credentials, Security};
use crate::runtime::{Task, unblock};

/// How often the files are read. Calls use the last reading, and so never wait for a disk.
const POLL_EVERY: Duration = Duration::from_secs(1);

/// What the files held at one moment. It has no `Debug`, so that it cannot end up in a message.
#[derive(Clone, Default, PartialEq)]
struct Secrets {
    ca: Option<Vec<u8>>,
    cert_and_key: Option<(Vec<u8>, Vec<u8>)>,
    user_and_password: Option<(String, String)>,
}

impl Secrets {
    fn options(&self) -> ConnectOptions {
        let mut options = ConnectOptions::new()
            .with_connect_timeout(Duration::from_secs(2))
            .with_keep_alive(Duration::from_secs(10), Duration::from_secs(5))
            .with_require_leader(true);
        if let Some(ca) = &self.ca {
            let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(ca));
            let own = self.cert_and_key.iter().map(|(cert, key)| Identity::from_pem(cert, key));
            options = options.with_tls(own.fold(tls, TlsOptions::identity));
        }
        if let Some((user, password)) = &self.user_and_password {
            options = options.with_user(user, password).with_auto_token_refresh(true);
        }
        options
    }
}

enum Tls {
    Off,
    /// etcd shows a certificate from this authority, and we show none.
    Server(PathBuf),
    Mutual(Arc<Credentials>),
}

/// Where the secrets come from.
struct Files {
    tls: Tls,
    user: Option<(String, Password)>,
}

fn read_password(password: Password) -> Result<String> {
    let file = match password {
        Password::Given(password) => return Ok(password),
        Password::File(file) => file,
    };
    let unusable = |cause: &dyn Display| {
        Error::new(
            ErrorKind::InvalidInput,
            format!("cannot use the password file {file:?}: {cause}"),
        )
    };
    let text = std::fs::read_to_string(&file).map_err(|cause| unusable(&cause))?;
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        line if line.is_empty() || line.contains('\n') => {
            Err(unusable(&"it must hold the password alone, on one line"))
        }
        line => Ok(line.to_owned()),
    }
}

impl Files {
    async fn read(&self) -> Result<Secrets> {
        let mut secrets = Secrets::default();
        match &self.tls {
            Tls::Off => {}
            Tls::Server(ca) => {
                let ca = ca.clone();
                let read =
                    move || tls::read_pem(&ca).and_then(|pem| tls::chain(&ca, &pem).map(|_| pem));
                secrets.ca = Some(unblock(read).await?);
            }
            Tls::Mutual(credentials) => {
                let pem = credentials.certificates().await.map(|good| good.pem.clone());
                (secrets.ca, secrets.cert_and_key) =
                    pem.map(|[ca, cert, key]| (ca, (cert, key))).unzip();
            }
        }
        if let Some((user, password)) = self.user.clone() {
            secrets.user_and_password = Some((user, unblock(|| read_password(password)).await?));
        }
        Ok(secrets)
    }

    /// Keeps `secrets` current. While the files are unusable, the last good reading stays.
    async fn poll(self, secrets: watch::Sender<Arc<Secrets>>) {
        let mut complaint = None;
        while !matches!(self.tls, Tls::Off) || self.user.is_some() {
            tokio::time::sleep(POLL_EVERY).await;
            let read = self.read().await;
            let before =
                std::mem::replace(&mut complaint, read.as_ref().err().map(Error::to_string));
            match read {
                Ok(now) if now != **secrets.borrow() => drop(secrets.send_replace(Arc::new(now))),
                Err(error) if complaint != before => {
                    tracing::warn!("keeping what was loaded before for etcd: {error}");
                }
                _ => {}
            }
        }
    }
}

struct Member {
    url: String,
    /// With what it was made from. A client of several members would go on giving a dead one its
    /// share of calls, so each has its own.
    client: Mutex<Option<(Client, Arc<Secrets>)>>,
}

impl Member {
    async fn client(&self, secrets: Arc<Secrets>) -> Result<Client, etcd_client::Error> {
        let mut slot = self.client.lock().await;
        if let Some((client, _)) = slot.as_ref().filter(|(_, used)| Arc::ptr_eq(used, &secrets)) {
            return Ok(client.clone());
        }
        // With a user this logs in, and otherwise it connects at the first call.
        let client = Client::connect([&self.url], Some(secrets.options())).await?;
        Ok(slot.insert((client, secrets)).0.clone())
    }
}

/// Moves on to the next member when it is dropped, unless its call has succeeded.
struct Attempt<'a>(&'a AtomicUsize, usize);

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.fetch_max(self.1 + 1, Ordering::Relaxed);
    }
}

pub(super) struct Members {
    all: Vec<Member>,
    /// Counts the times that a member was given up, and so says which is asked now.
    turn: AtomicUsize,
    secrets: watch::Receiver<Arc<Secrets>>,
    _polling: Task,
}

impl Members {
    /// Checks the comma-separated `urls` and reads the files, but connects to nobody yet.
    pub async fn new(urls: &str, node: &Security, access: &EtcdAccess) -> Result<Self> {
        let invalid = |cause: &dyn Display| {
            Error::new(ErrorKind::InvalidInput, format!("cannot use etcd at {urls:?}: {cause}"))
        };
        let endpoints: Vec<_> = urls.split(',').map(str::trim).collect();
        let is_https = endpoints.iter().all(|url| url.starts_with("https://"));
        for url in &endpoints {
            let Some(address) = url.strip_prefix(if is_https { "https://" } else { "http://" })
            else {
                return Err(invalid(&"write http://HOST:PORT, or https:// for every endpoint"));
            };
            let address = address.trim_end_matches('/');
            if !is_https {
                address::host(address)?;
            }
            if !is_https && !node.insecure {
                let resolved = tokio::net::lookup_host(address).await;
                let resolved: Vec<_> = resolved.map_err(|cause| invalid(&cause))?.collect();
                address::require_loopback(address, &resolved).map_err(|_| {
                    invalid(&"it is not on loopback: use https, or give --insecure")
                })?;
            }
        }

        let mutual = async |files: [&PathBuf; 3]| {
            let security = Security::tls(files[0], files[1], files[2]);
            unblock(move || Credentials::load(&security)).await.map(Tls::Mutual)
        };
        let own = access.tls_cert.as_ref().zip(access.tls_key.as_ref());
        let tls = match (&access.tls_ca, own, &node.files) {
            _ if !is_https => Tls::Off,
            (Some(ca), None, _) => Tls::Server(ca.clone()),
            (Some(ca), Some((cert, key)), _)
            | (None, Some((cert, key)), Some([ca, ..]))
            | (None, None, Some([ca, cert, key])) => mutual([ca, cert, key]).await?,
            (None, _, None) => {
                return Err(invalid(&"https needs --etcd-tls-ca, or the node's own TLS files"));
            }
        };
        let files = Files { tls, user: access.user.clone().zip(access.password.clone()) };
        let first = files.read().await?;
        // Without a user nothing is sent, and only the URL and the certificates are checked.
        let options = Secrets { user_and_password: None, ..first.clone() }.options();
        Client::connect(&endpoints, Some(options)).await.map_err(|cause| invalid(&cause))?;
        let (sender, secrets) = watch::channel(Arc::new(first));
        let member = |url: &str| Member { url: url.to_owned(), client: Mutex::default() };
        Ok(Self {
            all: endpoints.into_iter().map(member).collect(),
            turn: AtomicUsize::new(0),
            secrets,
            _polling: Task::spawn(files.poll(sender)),
        })
    }

    /// Asks one member. After a failure, or if the caller gives up, the next call asks another.
    pub async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T, etcd_client::Error>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let attempt = Attempt(&self.turn, self.turn.load(Ordering::Relaxed));
        let (member, secrets) =
            (&self.all[attempt.1 % self.all.len()], self.secrets.borrow().clone());
        let answer = call(member.client(secrets).await?).await;
        match &answer {
            Ok(_) => std::mem::forget(attempt),
            // etcd-client renews only a token that has expired, not one from before a change of
            // users or roles. A new client logs in again.
            Err(_) => drop(member.client.try_lock().map(|mut slot| slot.take())),
        }
        answer
    }
}
