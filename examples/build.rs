//! Copies pages of the manual so that their Rust samples run as tests, each in an empty directory.

use std::path::Path;
use std::{env, fs};

const PAGES: [&str; 8] = [
    "../README.md",
    "../tidelog/README.md",
    "../docs/store.md",
    "../docs/compression.md",
    "../docs/topics.md",
    "../docs/groups.md",
    "../docs/kafka.md",
    "../docs/bucket.md",
];
const BEFORE: &str = "# let dir = tempfile::tempdir()?; std::env::set_current_dir(&dir)?;";
const AFTER: &str = "# Ok::<(), Box<dyn std::error::Error>>(())";

fn main() -> std::io::Result<()> {
    let mut samples = String::from("The samples of the manual.\n");
    for page in PAGES {
        println!("cargo::rerun-if-changed={page}");
        for block in fs::read_to_string(page)?.split("```").skip(1).step_by(2) {
            if let Some(code) = block.strip_prefix("rust\n") {
                samples += &format!("\n```\n{BEFORE}\n{code}{AFTER}\n```\n");
            }
        }
    }
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("samples.md"), samples)
}
