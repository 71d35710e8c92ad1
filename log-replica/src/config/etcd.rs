//! The settings with which a node proves itself to etcd, and etcd to the node.

use std::path::PathBuf;

use log_segment::Result;

use super::invalid;

#[derive(Clone, PartialEq)]
pub(crate) enum Password {
    Given(String),
    File(PathBuf),
}

impl std::fmt::Debug for Password {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Given(_) => f.write_str("(hidden)"),
            Self::File(file) => write!(f, "(in {file:?})"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct EtcdAccess {
    pub tls_ca: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub user: Option<String>,
    pub password: Option<Password>,
}

impl EtcdAccess {
    /// Refuses settings that would be ignored with these `urls`, or that lack their other half.
    pub(super) fn check(&self, urls: Option<&str>) -> Result<()> {
        let has_tls = self.tls_ca.is_some() || self.tls_cert.is_some();
        Err(invalid(match urls {
            None if *self != Self::default() => "etcd's certificates and user need --etcd URL",
            Some(urls) if urls.contains('@') => {
                "etcd's URL cannot hold a user: give --etcd-user and --etcd-password-file"
            }
            Some(urls) if has_tls && urls.contains("http://") => {
                "etcd's certificates need https:// URLs"
            }
            _ if self.tls_cert.is_some() != self.tls_key.is_some() => {
                "give both --etcd-tls-cert and --etcd-tls-key, or neither"
            }
            _ if self.user.is_some() != self.password.is_some() => {
                "give both --etcd-user and --etcd-password-file (or etcd_password), or neither"
            }
            _ => return Ok(()),
        }))
    }
}
