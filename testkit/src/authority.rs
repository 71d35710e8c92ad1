//! A certificate authority for one test.

use std::path::PathBuf;
use std::time::SystemTime;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use tempfile::TempDir;

/// The three files that one side needs.
#[derive(Clone, Debug)]
pub struct Files {
    /// The authority's certificate.
    pub ca: PathBuf,
    /// Its own certificate.
    pub cert: PathBuf,
    /// Its key.
    pub key: PathBuf,
}

/// Issues certificates into a directory of its own.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
}

impl Default for Authority {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { issuer, dir: TempDir::new().unwrap() }
    }
}

impl Authority {
    /// Writes files for `name`, valid for the host of `address`, with URIs such as `tidelog:peer`.
    pub fn issue(&self, name: &str, address: &str, right: Option<&str>) -> Files {
        self.sign(name, address, right, CertificateParams::default())
    }

    /// As [`Self::issue`], for a certificate that expires at `end`.
    pub fn issue_until(
        &self,
        name: &str,
        address: &str,
        right: Option<&str>,
        end: SystemTime,
    ) -> Files {
        let mut params = CertificateParams::default();
        params.not_after = end.into();
        self.sign(name, address, right, params)
    }

    fn sign(
        &self,
        name: &str,
        address: &str,
        right: Option<&str>,
        mut params: CertificateParams,
    ) -> Files {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        params.subject_alt_names =
            CertificateParams::new([host.to_owned()]).unwrap().subject_alt_names;
        let uris = right.into_iter().flat_map(str::split_whitespace);
        params.subject_alt_names.extend(uris.map(|uri| SanType::URI(uri.try_into().unwrap())));
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        let write = |kind: &str, pem: String| {
            let path = self.dir.path().join(format!("{name}.{kind}"));
            std::fs::write(&path, pem).unwrap();
            path
        };
        Files {
            ca: write("ca", self.issuer.pem()),
            cert: write("cert", certificate.pem()),
            key: write("key", key.serialize_pem()),
        }
    }
}
