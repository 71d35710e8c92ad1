//! Mutual TLS, and the rights that a certificate gives.

mod access;
mod certificates;
mod credentials;

use std::path::PathBuf;

use log_segment::{Error, ErrorKind, Result};
use rustls::pki_types::CertificateDer;

pub(crate) use self::access::Access;
pub use self::access::Use;
#[cfg(feature = "etcd")]
pub(crate) use self::certificates::{chain, read_pem};
pub(crate) use self::credentials::Credentials;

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
