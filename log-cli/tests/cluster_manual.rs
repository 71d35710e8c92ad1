//! Runs the samples of docs/operations.md, as one shell script.

use std::path::Path;
use std::process::Command;

use tidelog_testkit::free_address;

fn blocks(page: &str, language: &str) -> String {
    page.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn the_samples_for_operators_work_as_written() {
    let mut page = include_str!("../../docs/operations.md").to_owned();
    for port in 7001..=7006 {
        page = page.replace(&format!("127.0.0.1:{port}"), &free_address());
    }
    let address = free_address();
    let page = page.replace("IP:127.0.0.1", &format!("IP:{}", address.split(':').next().unwrap()));
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("node.toml"), blocks(&page, "toml")).unwrap();

    let commands = Path::new(env!("CARGO_BIN_EXE_tidelog")).parent().unwrap();
    let path = format!("{}:{}", commands.display(), std::env::var("PATH").unwrap());
    let script = format!("trap 'kill $(jobs -p); wait' EXIT\nset -ex\n{}", blocks(&page, "sh"));
    let output =
        Command::new("bash").args(["-c", &script]).current_dir(&dir).env("PATH", path).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(printed.contains("\ndeposit 100\n") && printed.contains("\n4   127."), "{printed}");
}
