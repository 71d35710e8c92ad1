use std::io::Write;

use crate::shell::{Shell, lines};

/// `line N` with a key, and a timestamp in milliseconds.
fn record(number: u64, key: u64, time: u64) -> String {
    format!("{{\"value\":\"line {number}\",\"key\":\"{key}\",\"timestamp\":{time}}}\n")
}

fn shell_with(records: impl Iterator<Item = String>) -> Shell {
    let shell = Shell::new();
    let input: String = records.collect();
    assert_eq!(shell.feed("append log --format json --segment-bytes 4KiB", input).code, 0);
    shell
}

#[test]
fn last_gives_the_tail_of_what_the_other_flags_select_despite_gaps() {
    // Compaction leaves few of the second half, whose keys repeat.
    let key = |n| if n < 300 || n % 50 == 0 { n } else { 1000 + n % 3 };
    let shell = shell_with((0..600).map(|n| record(n, key(n), n)));
    for change in ["stat log", "compact log", "trim log --before 200"] {
        shell.ok(change);
        for flags in ["", " --key 1001", " --key 250", " --until 500", " --from 290 --to 420"] {
            let all = shell.ok(&format!("cat log{flags}"));
            let all: Vec<_> = all.split_inclusive('\n').collect();
            assert!(!all.is_empty());
            for count in [0, 1, 7, 70, usize::MAX] {
                let printed = shell.ok(&format!("cat log{flags} --last {count}"));
                let tail = all[all.len().saturating_sub(count)..].concat();
                assert_eq!(printed, tail, "{change}:{flags} --last {count}");
            }
        }
    }
    assert!(shell.ok("cat log").lines().count() < 300);
    shell.fails("cat log --from 12 --last 1000", 3, "offset 12 is gone");
    shell.fails("cat log --last 1 --cursor mailer", 2, "cannot be used with");
}

#[test]
fn last_reads_only_the_end_of_the_log() {
    let shell = Shell::with_log(1000);
    let files = std::fs::read_dir(shell.path("log")).unwrap().map(|file| file.unwrap().path());
    let oldest = files.filter(|path| path.extension().is_some_and(|it| it == "log")).min();
    std::fs::remove_file(oldest.unwrap()).unwrap();
    assert_eq!(shell.feed("cat log", "").code, 4);
    assert_eq!(shell.ok("cat log --last 10"), lines(990..1000));
}

#[test]
fn until_and_since_split_a_log_whose_times_are_out_of_order() {
    let shell = shell_with((0..).zip([10, 20, 40, 25, 50]).map(|(n, time)| record(n, n, time)));
    for (time, split) in [(10, 0), (20, 1), (30, 2), (50, 4), (51, 5)] {
        assert_eq!(shell.ok(&format!("cat log --until {time}")), lines(0..split));
        assert_eq!(shell.ok(&format!("cat log --since {time}")), lines(split..5));
    }
    assert_eq!(shell.ok("cat log --since 20 --until 50 --follow"), lines(1..4));
    shell.fails("cat log --since 1h --until 2h", 2, "is after --until");
}

#[test]
fn following_ends_at_until_and_leaves_the_cursor_before_that_entry() {
    let shell = Shell::new();
    let mut append = shell.start("append log --format json --print-offsets");
    write!(append.input, "{}{}", record(0, 7, 10), record(1, 7, 20)).unwrap();
    assert_eq!([append.line(), append.line()], ["0", "1"]);
    let mut tail = shell.start("cat log --follow --last 1");
    let mut cat = shell.start("cat log --follow --key 7 --until 50 --cursor mailer");
    assert_eq!([tail.line(), cat.line(), cat.line()], ["line 1", "line 0", "line 1"]);
    write!(append.input, "{}{}{}", record(2, 8, 30), record(3, 7, 40), record(4, 8, 50)).unwrap();
    assert_eq!([tail.line(), cat.line()], ["line 2", "line 3"]);
    assert!(cat.output.next().is_none() && cat.process.wait().success());
    assert_eq!(shell.ok("cat log --cursor mailer"), lines(4..5));
}

#[test]
fn a_key_matches_whole_and_an_empty_one_is_not_a_missing_one() {
    let shell = shell_with((0..).zip([1, 11, 1]).map(|(n, key)| record(n, key, n)));
    shell.feed(
        "append log --format json",
        "{\"value\":\"none\"}\n{\"value\":\"empty\",\"key\":\"\"}",
    );
    assert_eq!(shell.ok("cat log --key 1"), "line 0\nline 2\n");
    assert_eq!(shell.ok("cat log --key="), "empty\n");
    assert_eq!(shell.ok("cat log --key 2"), "");
}
