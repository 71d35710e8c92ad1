//! Which topics a caller may use, and for what.

use log_segment::{Error, ErrorKind, Result};
use rustls::pki_types::CertificateDer;

use super::Right;
use crate::topics::admin::is_internal;

/// What a request does to a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Learns its partitions, leaders and marks. Any grant allows that.
    Look,
    /// Reads its entries, and moves its cursors.
    Read,
    /// Appends to it.
    Write,
    /// Creates, alters, trims or deletes it.
    Manage,
}

impl Use {
    fn prefix(self) -> &'static str {
        match self {
            Self::Look | Self::Read => "tidelog:read:",
            Self::Write => "tidelog:write:",
            Self::Manage => "tidelog:manage:",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub right: Right,
    /// Each with a name, or a prefix and `*`. With any, the caller may do nothing else.
    grants: Vec<(Use, String)>,
}

fn denied(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("not permitted: {message}"))
}

/// Whether a URI that is no grant by topic is meant as one.
fn is_mistyped(uri: &str) -> bool {
    let uri = uri.to_ascii_lowercase();
    let is_grant = |it: &str| it.contains(':') || ["read", "write", "manage"].contains(&it);
    uri.strip_prefix("tidelog:").is_some_and(is_grant)
}

impl Access {
    pub fn full() -> Self {
        Self { right: Right::Peer, grants: Vec::new() }
    }

    /// What the alternative names of a verified chain's first certificate allow.
    pub fn of(chain: Option<&[CertificateDer<'_>]>) -> Self {
        let (right, first) = (Right::of(chain), chain.and_then(<[_]>::first));
        let certificate = first.and_then(|first| webpki::EndEntityCert::try_from(first).ok());
        let grant = |name: &str| {
            let mut uses = [Use::Read, Use::Write, Use::Manage].into_iter();
            let known = uses.find_map(|it| Some((it, name.strip_prefix(it.prefix())?.to_owned())));
            // A mistyped grant must not leave its holder unlimited. No topic has an empty name.
            known.or_else(|| is_mistyped(name).then(|| (Use::Read, String::new())))
        };
        let names = certificate.iter().flat_map(|certificate| certificate.valid_uri_names());
        Self { right, grants: names.filter_map(grant).filter(|_| right < Right::Peer).collect() }
    }

    /// What a user may do who has logged in: the same as with such a certificate.
    pub fn of_user(is_admin: bool, grants: Vec<(Use, String)>) -> Self {
        Self { right: if is_admin { Right::Admin } else { Right::Client }, grants }
    }

    pub fn is_limited(&self) -> bool {
        !self.grants.is_empty()
    }

    pub fn allows(&self, wanted: Use, topic: &str) -> bool {
        let covers = |(granted, pattern): &(Use, String)| {
            (wanted == Use::Look || wanted == *granted)
                && pattern.strip_suffix('*').map_or(pattern == topic, |it| topic.starts_with(it))
        };
        match self.is_limited() {
            // Every consumer has to find the leader of the groups' topic.
            _ if is_internal(topic) => {
                wanted == Use::Look || !self.is_limited() && self.right >= Right::Admin
            }
            true => self.grants.iter().any(covers),
            false => wanted != Use::Manage || self.right >= Right::Admin,
        }
    }

    pub fn require(&self, wanted: Use, topic: &str) -> Result<()> {
        if self.allows(wanted, topic) {
            return Ok(());
        }
        if is_internal(topic) {
            return Err(denied(format!("{topic:?} is internal, and needs URI:tidelog:admin")));
        }
        let or_admin = if self.is_limited() { "" } else { "URI:tidelog:admin or " };
        let needed = format!("{or_admin}URI:{}{topic}", wanted.prefix());
        Err(denied(format!("this needs a certificate with the alternative name {needed}")))
    }

    /// For what concerns the default log or the whole cluster.
    pub fn require_unlimited(&self, needed: Right, what: &str) -> Result<()> {
        match self.is_limited() {
            true => Err(denied(format!("{what}, with a certificate that is for some topics only"))),
            false => self.right.require(needed, what),
        }
    }
}
