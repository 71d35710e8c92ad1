//! The network settings that the environment gives, for those that the caller leaves out.

use std::env::var_os;
use std::path::PathBuf;

/// The files of the settings `tls_ca`, `tls_cert` and `tls_key`.
pub(crate) fn tls() -> [Option<PathBuf>; 3] {
    ["TIDELOG_TLS_CA", "TIDELOG_TLS_CERT", "TIDELOG_TLS_KEY"]
        .map(|name| var_os(name).filter(|file| !file.is_empty()).map(PathBuf::from))
}

/// Only a clear yes allows plain text.
pub(crate) fn insecure() -> bool {
    let yes = ["1", "true", "yes", "on"];
    var_os("TIDELOG_INSECURE").is_some_and(|it| yes.iter().any(|yes| it.eq_ignore_ascii_case(yes)))
}
