//! A node's settings, as the text that its configuration file takes.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use tidelog::cluster::Config;

use crate::environment;
use crate::pointer::{cleared, given, path, text};
use crate::status::{guard, invalid, release, tidelog_status};

/// How to start a node. Free it with tidelog_config_free, as soon as you like.
pub struct tidelog_config(pub(crate) Config);

/// The default settings, for a node that keeps its copy in `dir`. Those of TLS come from
/// TIDELOG_TLS_CA, TIDELOG_TLS_CERT, TIDELOG_TLS_KEY and TIDELOG_INSECURE in the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidelog_config_new(
    dir: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<tidelog_config>>>>,
) -> tidelog_status {
    let out = cleared(out);
    guard(|| {
        // SAFETY: the header asks for a string.
        let mut config = Config::new(unsafe { path(dir, "dir") }?);
        for (name, file) in ["tls_ca", "tls_cert", "tls_key"].into_iter().zip(environment::tls()) {
            let Some(file) = file else { continue };
            config.set(
                name,
                file.to_str().ok_or_else(|| invalid(format!("{file:?} is not UTF-8")))?,
            )?;
        }
        config.set("insecure", &environment::insecure().to_string())?;
        *out? = Some(Box::new(tidelog_config(config)));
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
