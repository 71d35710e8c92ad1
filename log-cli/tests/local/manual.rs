//! Runs what the manual shows of the command and the format.

use std::path::Path;
use std::process::Command;

use crate::shell::{PROGRAM, Shell};

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    let blocks: Vec<_> =
        fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect();
    assert!(!blocks.is_empty());
    blocks
}

#[test]
fn the_manuals_sessions_print_what_they_show() {
    let path = format!(
        "{}:{}",
        Path::new(PROGRAM).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    for page in [
        include_str!("../../../README.md"),
        include_str!("../../../docs/cli.md"),
        include_str!("../../../docs/compression.md"),
        include_str!("../../../docs/bucket.md"),
    ] {
        let shell = Shell::new();
        for step in blocks(page, "console").iter().flat_map(|block| block[2..].split("\n$ ")) {
            let (line, expected) = step.split_once('\n').unwrap_or((step, ""));
            let mut command = Command::new("sh");
            command
                .args(["-c", &format!("exec 2>&1; {line}")])
                .current_dir(&shell.0)
                .env("PATH", &path);
            let output = command.output().unwrap();
            assert_eq!(
                String::from_utf8_lossy(&output.stdout).trim_end(),
                expected.trim_end(),
                "{line}"
            );
            assert!(output.status.success(), "{line}");
        }
    }
}

#[test]
fn the_reader_in_the_format_page_reads_what_cat_does() {
    let shell = Shell::with_log(700);
    let record = |n| {
        format!(
            "{{\"key\":\"{}\",\"value\":\"{n}\",\"timestamp\":{n},\"headers\":{{\"h\":\"v\"}}}}\n",
            n * n % 50
        )
    };
    shell.feed(
        "append log --format json --segment-bytes 4KiB",
        (0..300).map(record).collect::<String>(),
    );
    shell.ok("compact log --segment-bytes 8KiB");
    shell.feed("append log", "a\nb\nc");
    shell.ok("truncate log --from 1002");
    shell.ok("trim log --before 333");
    shell.feed("append log", "d");
    let script = blocks(include_str!("../../../docs/format.md"), "python")[0];
    let output =
        Command::new("python3").args(["-c", script]).arg(shell.path("log")).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        shell.ok("cat log"),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
