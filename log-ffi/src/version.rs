//! The version, of the header and of the library.

use std::ffi::c_char;

/// The version of this header: major * 1000000 + minor * 1000 + patch.
pub const TIDELOG_VERSION_NUMBER: u32 = 1001;

/// The version of the library, such as "0.1.0". The string lives for ever.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The TIDELOG_VERSION_NUMBER that the library was built with.
#[unsafe(no_mangle)]
pub extern "C" fn tidelog_version_number() -> u32 {
    TIDELOG_VERSION_NUMBER
}
