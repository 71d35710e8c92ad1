//! Gives the shared library its soname.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // `nodelete`, since thread-local destructors and fork handlers outlive a `dlclose`.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtidelog.so.0,-z,nodelete");
        // Rust would export the C functions of every dependency too, as those of `crc-fast`.
        println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    }
}
