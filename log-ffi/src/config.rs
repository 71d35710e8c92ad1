//! A node's settings, as the text that its configuration file takes.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use log_replica::Config;

use crate::pointer::{cleared, given, path, text};
use crate::status::{guard, release, tidelog_status};

/// How to start a node. Free it with tidelog_config_free, as soon as you like.
pub struct tidelog_config(pub(crate) Config);

/// The default settings, for a node that keeps its copy in `dir`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_config_new(
    dir: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_config>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        // SAFETY: the header asks for a string.
        *out? = Some(Box::new(tidelog_config(Config::new(unsafe { path(dir, "dir") }?))));
        Ok(())
    })
}

/// Changes one setting, named and written as for `tidelog serve`: "id" and "2", "listen" and
/// "127.0.0.1:7002", "peers" and "1=HOST:PORT,2=HOST:PORT,3=HOST:PORT", "max_bytes" and "10GiB",
/// "tls_ca" and a path, and so on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_config_set(
    config: Option<&mut tidelog_config>,
    name: *const c_char,
    value: *const c_char,
) -> tidelog_status {
    // SAFETY: the header asks for strings.
    guard(|| unsafe { given(config, "config")?.0.set(text(name, "name")?, text(value, "value")?) })
}

/// Applies the settings in a TOML file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_config_load(
    config: Option<&mut tidelog_config>,
    file: *const c_char,
) -> tidelog_status {
    // SAFETY: the header asks for a string.
    guard(|| given(config, "config")?.0.load(unsafe { path(file, "file") }?))
}

/// Frees the settings.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_config_free(config: Option<Box<tidelog_config>>) {
    release(config);
}
