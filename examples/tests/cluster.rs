//! Runs the examples that start a cluster. `cargo test` builds them first.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use tidelog_testkit::{Process, Signal};

fn example(name: &str) -> Command {
    let test = std::env::current_exe().unwrap();
    Command::new(test.ancestors().nth(2).unwrap().join("examples").join(name))
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_bank_ends_with_one_balance() {
    assert_eq!(run(&mut example("bank")).matches(": balance 8400\n").count(), 3);
}

#[test]
fn a_topic_and_a_group_carry_a_file_through_a_kill() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let awkward = [&b"\n\r\n\xff\xfe\nsame\nsame\n".repeat(4000)[..], b"no newline"].concat();
    for (text, entries) in [(awkward, 20_001), (Vec::new(), 0)] {
        std::fs::write(&file, text).unwrap();
        let report = run(example("cluster").arg(file.path()));
        assert!(report.contains(&format!("entries: {entries}\n")), "{report}");
        assert!(report.ends_with("all three copies have the whole file\n"), "{report}");
    }
    let missing = example("cluster").arg("no-such-file").output().unwrap();
    assert!(
        !missing.status.success()
            && String::from_utf8_lossy(&missing.stderr).contains("no-such-file")
    );
}

#[test]
fn the_cluster_leaves_no_process_behind_however_it_ends() {
    for signal in [Signal::INT, Signal::KILL] {
        let scratch = tempfile::tempdir().unwrap();
        let mut command = example("cluster");
        let mut cluster =
            Process::spawn(command.env("TMPDIR", scratch.path()).stdout(Stdio::piped()));
        let mut output = BufReader::new(cluster.0.stdout.take().unwrap());
        assert!((&mut output).lines().any(|line| line.unwrap().contains("high-water mark")));
        cluster.signal(signal);
        // The nodes share this pipe, so it ends only when they all have.
        output.read_to_end(&mut Vec::new()).unwrap();
        let left = std::fs::read_dir(scratch.path()).unwrap().count();
        assert!(signal == Signal::KILL || left == 0);
    }
}
