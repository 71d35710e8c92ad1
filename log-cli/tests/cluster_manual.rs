//! Runs the samples of each page that starts nodes, as one shell script.

use std::path::Path;
use std::process::Command;

use tidelog_testkit::free_address;

fn blocks(page: &str, language: &str) -> String {
    page.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Gives what the samples print.
fn run(mut page: String) -> String {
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
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_readmes_samples_start_a_cluster_and_a_server_for_kafkas_clients() {
    let printed = run(include_str!("../../README.md").replace("127.0.0.1:9092", &free_address()));
    assert!(printed.starts_with("deposit 100\n"), "{printed}");
}

#[test]
fn the_samples_for_operators_work_as_written() {
    let printed = run(include_str!("../../docs/operations.md").to_owned());
    assert!(printed.contains("\ndeposit 100\n") && printed.contains("\n4   127."), "{printed}");
}

#[test]
fn the_samples_take_a_newcomer_to_a_topic_on_three_nodes() {
    // The default port may be taken, so it is spelled out, to be replaced like the others.
    let page = include_str!("../../docs/topics.md");
    let printed = run(page.replace("serve data &", "serve data --listen 127.0.0.1:7001 &"));
    assert!(printed.starts_with("{\"account\": 7, \"deposit\": 100}\norders: 12 "), "{printed}");
    let has_its_share = |line: &&str| line.split_whitespace().skip(3).eq(["12", "4", "ok"]);
    assert_eq!(printed.lines().filter(has_its_share).count(), 3, "{printed}");
}

#[test]
fn the_samples_share_a_topic_in_a_group() {
    let page = include_str!("../../docs/groups.md");
    let printed = run(page.replace("serve data &", "serve data --listen 127.0.0.1:7001 &"));
    assert!(
        printed.starts_with("one\ntwo\nthree\nmailer: 0 members, and a lag of 0\n"),
        "{printed}"
    );
}

#[test]
fn the_samples_serve_kafkas_clients_and_keep_their_users() {
    let (page, [url, kafka]) =
        (include_str!("../../docs/kafka.md"), [(); 2].map(|()| free_address()));
    let listen = format!(
        "--listen {url} --kafka {kafka} &\ntidelog status tidelog://{url} --wait-healthy >&2"
    );
    let printed = run(page.replace("--kafka 127.0.0.1:9092 &", &listen));
    let rows =
        Vec::from_iter(printed.lines().skip(1).map(|it| Vec::from_iter(it.split_whitespace())));
    assert_eq!(rows, [&["operator", "admin"][..], &["shop", "read:prices", "write:orders*"]]);
}

#[test]
fn the_samples_restore_a_topic_from_a_bucket() {
    let printed = run(include_str!("../../docs/bucket.md").to_owned());
    assert!(
        printed.starts_with("deposit 100\nTOPIC") && printed.ends_with("1\ndeposit 100\n"),
        "{printed}"
    );
}
