//! One reading of the three TLS files, and whether others would accept it.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use log_segment::{Error, ErrorKind, Result};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use super::Right;

/// The authority, our chain and our key, as PEM.
pub(crate) type Pem = [Vec<u8>; 3];

/// Both ends' settings, made from one reading of the files.
pub(crate) struct Certificates {
    pub pem: Pem,
    pub right: Right,
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    /// The same, but it also takes a client without a certificate, which must then log in.
    pub server_with_login: Arc<ServerConfig>,
    /// The Unix seconds in which the whole chain is valid.
    pub valid: std::ops::RangeInclusive<u64>,
    files: [PathBuf; 3],
    chain: Vec<CertificateDer<'static>>,
    as_client: Arc<dyn ClientCertVerifier>,
    as_server: Arc<WebPkiServerVerifier>,
}

/// Leaves out the key.
impl std::fmt::Debug for Certificates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Certificates").field(&self.files).finish()
    }
}

fn unusable(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot use the TLS file {path:?}: {cause}"))
}

pub(crate) fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let pem = std::fs::read(path).map_err(|cause| unusable(path, cause))?;
    Ok(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem).to_vec())
}

pub(super) fn read([ca, cert, key]: &[PathBuf; 3]) -> Result<Pem> {
    Ok([read_pem(ca)?, read_pem(cert)?, read_pem(key)?])
}

pub(crate) fn chain(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(unusable(path, "it holds no certificate in PEM form")),
        chain => chain.map_err(|cause| unusable(path, cause)),
    }
}

pub(super) fn show_time(unix_seconds: u64) -> impl Display {
    /// The last second of the year 9999. A certificate whose dates are unreadable has a later end.
    const LAST: u64 = 253_402_300_799;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(unix_seconds.min(LAST)))
}

fn unix_time(seconds: u64) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(seconds))
}

/// The time nearest to `time` at which no date in the chain stands against it. The verifier names
/// the date that it objects to, so this finds the very limits that the other side will apply.
fn nearest_valid(
    verifier: &dyn ClientCertVerifier,
    chain: &[CertificateDer],
    mut time: u64,
) -> u64 {
    for _ in chain {
        let verdict = verifier.verify_client_cert(&chain[0], &chain[1..], unix_time(time));
        match verdict {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::ExpiredContext { not_after: limit, .. }
                | CertificateError::NotValidYetContext { not_before: limit, .. },
            )) => time = limit.as_secs(),
            _ => break,
        }
    }
    time
}

impl Certificates {
    /// Checks that the files fit together, and that the chain is valid at `now`.
    pub(super) fn parse(files: &[PathBuf; 3], pem: Pem, now: u64) -> Result<Self> {
        let [ca, cert, key] = files;
        let mut roots = RootCertStore::empty();
        for root in chain(ca, &pem[0])? {
            roots.add(root).map_err(|cause| unusable(ca, cause))?;
        }
        let roots = Arc::new(roots);
        let chain = chain(cert, &pem[1])?;
        let secret = PrivateKeyDer::from_pem_slice(&pem[2])
            .map_err(|_| unusable(key, "it holds no unencrypted private key in PEM form"))?;
        let misfit = |cause| unusable(key, format!("it does not fit {cert:?}: {cause}"));
        // ring has no post-quantum key exchange, but it builds with nothing but a C compiler.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let as_client =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
                .build()
                .map_err(|cause| unusable(ca, cause))?;
        let as_server =
            WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone())
                .build()
                .map_err(|cause| unusable(ca, cause))?;
        let optional = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .allow_unauthenticated()
            .build()
            .map_err(|cause| unusable(ca, cause))?;
        let server_with = |verifier| {
            let mut server = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[&rustls::version::TLS13])
                .map_err(misfit)?
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain.clone(), secret.clone_key())
                .map_err(misfit)?;
            // A resumed session would outlive the certificate that it began with.
            server.send_tls13_tickets = 0;
            Ok::<_, Error>(Arc::new(server))
        };
        let (server, server_with_login) = (server_with(as_client.clone())?, server_with(optional)?);
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(misfit)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain.clone(), secret)
            .map_err(misfit)?;

        let [from, until] = [0, u64::MAX].map(|time| nearest_valid(&*as_client, &chain, time));
        if now > until {
            return Err(unusable(cert, format!("it expired at {}: renew it", show_time(until))));
        }
        if now < from {
            let cause = format!("it is not valid until {}: check the clocks", show_time(from));
            return Err(unusable(cert, cause));
        }
        Ok(Self {
            pem,
            right: Right::of(Some(&chain)),
            client: Arc::new(client),
            server,
            server_with_login,
            valid: from..=until,
            files: files.clone(),
            chain,
            as_client,
            as_server,
        })
    }

    /// Refuses these in place of `old` if they fail a check that `old` passes. `host` is given for
    /// a node. A check that both fail is no reason: the authority that we trust need not be the
    /// one that has signed our own certificate.
    pub(super) fn check_replaces(&self, old: &Self, host: Option<&ServerName>) -> Result<()> {
        let [ca, cert, _] = &self.files;
        if host.is_some() && self.right < Right::Peer {
            let cause = "it lacks the alternative name URI:tidelog:peer, which a node needs";
            return Err(unusable(cert, cause));
        }
        let mut verdicts = self.verdicts(host).into_iter().zip(old.verdicts(host));
        match verdicts.find_map(|(new, old)| old.ok().and(new.err())) {
            None => Ok(()),
            Some(rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            )) => Err(unusable(cert, format!("it is not signed by an authority in {ca:?}"))),
            Some(cause) => Err(unusable(cert, cause)),
        }
    }

    /// What one who trusts our authority says to us as a client, and as the server at `host`.
    fn verdicts(&self, host: Option<&ServerName>) -> [Result<(), rustls::Error>; 2] {
        let (own, rest, time) = (&self.chain[0], &self.chain[1..], unix_time(*self.valid.end()));
        let as_server =
            |host| self.as_server.verify_server_cert(own, rest, host, &[], time).map(drop);
        [
            self.as_client.verify_client_cert(own, rest, time).map(drop),
            host.map_or(Ok(()), as_server),
        ]
    }
}
