//! Mutual TLS, and the rights that a certificate gives.
//!
//! The files are read again for every new connection, so a renewed certificate needs no restart.
//! While they are unusable, halfway through being replaced for example, the last good set stays.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use log_segment::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::runtime::unblock;

/// How connections are protected. The default is plain text, on loopback addresses only.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Security {
    pub(crate) files: Option<[PathBuf; 3]>,
    pub(crate) insecure: bool,
}

impl Security {
    /// Mutual TLS from PEM files: the authority to trust, our certificate chain, and its key.
    pub fn tls(ca: impl Into<PathBuf>, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { files: Some([ca.into(), cert.into(), key.into()]), insecure: false }
    }

    /// Plain text on any address. Whoever reaches the port has every right.
    pub fn insecure() -> Self {
        Self { files: None, insecure: true }
    }

    /// From the four settings that front ends offer, refusing those that make no sense together.
    #[doc(hidden)]
    pub fn from_settings(
        tls_ca: Option<PathBuf>,
        tls_cert: Option<PathBuf>,
        tls_key: Option<PathBuf>,
        insecure: bool,
    ) -> Result<Self> {
        let problem = match (tls_ca, tls_cert, tls_key) {
            (None, None, None) => return Ok(Self { files: None, insecure }),
            (Some(ca), Some(cert), Some(key)) if !insecure => return Ok(Self::tls(ca, cert, key)),
            (Some(_), Some(_), Some(_)) => "--insecure contradicts the TLS settings: drop one",
            _ => "TLS needs all three of --tls-ca, --tls-cert and --tls-key",
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }
}

/// What the other side may do. Each right includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Right {
    Client,
    Admin,
    Peer,
}

impl Right {
    /// The right named among the alternative names of a verified chain's first certificate.
    pub fn of(chain: Option<&[CertificateDer<'_>]>) -> Self {
        let first = chain.and_then(<[_]>::first);
        let Some(Ok(certificate)) = first.map(webpki::EndEntityCert::try_from) else {
            return Self::Client;
        };
        [Self::Peer, Self::Admin]
            .into_iter()
            .find(|right| certificate.valid_uri_names().any(|name| name == right.uri()))
            .unwrap_or(Self::Client)
    }

    fn uri(self) -> &'static str {
        match self {
            Self::Client => "tidelog:client",
            Self::Admin => "tidelog:admin",
            Self::Peer => "tidelog:peer",
        }
    }

    pub fn require(self, needed: Self, what: &str) -> Result<()> {
        if self >= needed {
            return Ok(());
        }
        let message = format!(
            "not permitted: {what} needs a certificate with the alternative name URI:{}",
            needed.uri()
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

/// Both ends' settings, made from one reading of the files.
#[derive(Debug)]
pub(crate) struct Certificates {
    pem: [Vec<u8>; 3],
    pub right: Right,
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot use the TLS file {path:?}: {cause}"))
}

fn read(files: &[PathBuf; 3]) -> Result<[Vec<u8>; 3]> {
    let read = |path: &PathBuf| match std::fs::read(path) {
        Ok(pem) => Ok(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem).to_vec()),
        Err(cause) => Err(unusable(path, cause)),
    };
    Ok([read(&files[0])?, read(&files[1])?, read(&files[2])?])
}

fn chain(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(unusable(path, "it holds no certificate in PEM form")),
        chain => chain.map_err(|cause| unusable(path, cause)),
    }
}

impl Certificates {
    fn parse([ca, cert, key]: &[PathBuf; 3], pem: [Vec<u8>; 3]) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for root in chain(ca, &pem[0])? {
            roots.add(root).map_err(|cause| unusable(ca, cause))?;
        }
        let roots = Arc::new(roots);
        let ours = chain(cert, &pem[1])?;
        let secret = PrivateKeyDer::from_pem_slice(&pem[2])
            .map_err(|_| unusable(key, "it holds no unencrypted private key in PEM form"))?;
        let misfit = |cause| unusable(key, format!("it does not fit {cert:?}: {cause}"));
        // ring has no post-quantum key exchange, but it builds with nothing but a C compiler.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .build()
            .map_err(|cause| unusable(ca, cause))?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(misfit)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(ours.clone(), secret.clone_key())
            .map_err(misfit)?;
        // A resumed session would outlive the certificate that it began with.
        server.send_tls13_tickets = 0;
        let right = Right::of(Some(&ours));
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(misfit)?
            .with_root_certificates(roots)
            .with_client_auth_cert(ours, secret)
            .map_err(misfit)?;
        Ok(Self { pem, right, client: Arc::new(client), server: Arc::new(server) })
    }
}

/// A [`Security`] with its files loaded.
#[derive(Debug)]
pub(crate) struct Credentials {
    security: Security,
    loaded: Mutex<Option<Arc<Certificates>>>,
    /// The last complaint about the files, so that each is logged once.
    complaint: Mutex<String>,
}

impl Credentials {
    pub fn load(security: &Security) -> Result<Arc<Self>> {
        let loaded = match &security.files {
            Some(files) => Some(Arc::new(Certificates::parse(files, read(files)?)?)),
            None => None,
        };
        let security = security.clone();
        Ok(Arc::new(Self { security, loaded: Mutex::new(loaded), complaint: Mutex::default() }))
    }

    pub fn loopback_only(&self) -> bool {
        self.security.files.is_none() && !self.security.insecure
    }

    /// What the files hold now, or `None` without TLS.
    pub async fn certificates(&self) -> Option<Arc<Certificates>> {
        let files = self.security.files.clone()?;
        let known = self.loaded.lock().clone()?;
        let pem = known.pem.clone();
        let reread = unblock(move || match read(&files)? {
            now if now == pem => Ok(None),
            now => Certificates::parse(&files, now).map(Some),
        });
        match reread.await {
            Ok(None) => Some(known),
            Ok(Some(fresh)) => {
                tracing::info!("loaded new TLS certificates");
                Some(self.loaded.lock().insert(Arc::new(fresh)).clone())
            }
            Err(error) => {
                let text = error.to_string();
                if std::mem::replace(&mut *self.complaint.lock(), text.clone()) != text {
                    tracing::warn!("keeping the TLS certificates loaded before: {text}");
                }
                Some(known)
            }
        }
    }
}
