//! A password as SCRAM stores it. That checks a login, and cannot be used to make one.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rsasl::mechanisms::scram::tools::{derive_keys, hash_password};
use sha2::digest::FixedOutputReset;
use sha2::digest::core_api::BlockSizeUser;
use sha2::{Digest, Sha256, Sha512};

/// Kafka's clients accept no fewer and no more.
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=16_384;
const NEW_ITERATIONS: u32 = 8192;
pub(super) const SALT_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hash {
    Sha256,
    Sha512,
}

impl Hash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn mechanism(self) -> &'static str {
        ["SCRAM-SHA-256", "SCRAM-SHA-512"][self as usize]
    }

    fn bytes(self) -> usize {
        [32, 64][self as usize]
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret {
    pub hash: Hash,
    pub iterations: u32,
    pub salt: Vec<u8>,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

fn keys<D>(password: &[u8], iterations: u32, salt: &[u8]) -> (Vec<u8>, Vec<u8>)
where
    D: Digest + BlockSizeUser + FixedOutputReset + Clone + Sync,
{
    let mut salted = Default::default();
    hash_password::<D>(password, iterations, salt, &mut salted);
    let (client_key, server_key) = derive_keys::<D>(&salted);
    (D::digest(client_key).to_vec(), server_key.to_vec())
}

impl Secret {
    pub(super) fn new(hash: Hash, password: &[u8], salt: &[u8]) -> Self {
        Self::derive(hash, password, NEW_ITERATIONS, salt)
    }

    fn derive(hash: Hash, password: &[u8], iterations: u32, salt: &[u8]) -> Self {
        let (stored_key, server_key) = match hash {
            Hash::Sha256 => keys::<Sha256>(password, iterations, salt),
            Hash::Sha512 => keys::<Sha512>(password, iterations, salt),
        };
        Self { hash, iterations, salt: salt.into(), stored_key, server_key }
    }

    /// One that no password fits. It lets a login as an unknown user look like any other.
    pub fn decoy(hash: Hash, seed: &[u8], name: &str) -> Self {
        let salt = Sha256::digest([seed, hash.mechanism().as_bytes(), name.as_bytes()].concat());
        let (salt, key) = (salt[..SALT_BYTES].into(), vec![0; hash.bytes()]);
        Self { hash, iterations: NEW_ITERATIONS, salt, stored_key: key.clone(), server_key: key }
    }

    /// It compares hashes that the caller cannot choose, so its time gives nothing away.
    pub fn fits(&self, password: &[u8]) -> bool {
        Self::derive(self.hash, password, self.iterations, &self.salt) == *self
    }

    /// From the form of RFC 5803.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let [mechanism, iterations, salt, stored_key, server_key] =
            *Vec::from_iter(text.split(['$', ':']))
        else {
            return None;
        };
        let hash =
            Hash::ALL.into_iter().find(|it| it.mechanism().eq_ignore_ascii_case(mechanism))?;
        let key = |text| STANDARD.decode(text).ok().filter(|key| key.len() == hash.bytes());
        Some(Self {
            hash,
            iterations: iterations.parse().ok().filter(|it| ITERATIONS.contains(it))?,
            salt: STANDARD.decode(salt).ok().filter(|salt| !salt.is_empty())?,
            stored_key: key(stored_key)?,
            server_key: key(server_key)?,
        })
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored, server] =
            [&self.salt, &self.stored_key, &self.server_key].map(|it| STANDARD.encode(it));
        write!(f, "{}${}:{salt}${stored}:{server}", self.hash.mechanism(), self.iterations)
    }
}
