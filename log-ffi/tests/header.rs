//! The committed header is what the sources generate. `make header` brings it up to date.

use std::path::Path;

/// The order in which a newcomer needs them.
const MODULES: &str = "status version log append entry reader batch completion options cursor \
                       checkpoint upkeep logger config buffer state_machine node topics topic \
                       topic_description topic_reader consumer groups";

#[test]
fn the_header_matches_the_sources() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut builder = cbindgen::Builder::new().with_config(config);
    for module in MODULES.split(' ') {
        builder = builder.with_src(root.join(format!("src/{module}.rs")));
    }
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    // A plain literal of this size is not portable C.
    let generated = String::from_utf8(generated).unwrap();
    let generated = generated.replace(&format!("{}ull", u64::MAX), "UINT64_MAX");
    let generated = generated.replace(&u64::MAX.to_string(), "UINT64_MAX");

    let header = root.join("include/tidelog.h");
    if std::env::var_os("TIDELOG_WRITE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    let committed = std::fs::read_to_string(header).unwrap();
    assert!(committed == generated, "include/tidelog.h is out of date: run `make header`");
}
