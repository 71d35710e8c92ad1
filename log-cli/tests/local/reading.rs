use std::io::{Read, Write};

use crate::shell::{Shell, lines};

#[test]
fn cat_takes_a_half_open_range_and_says_when_it_is_gone() {
    let shell = Shell::with_log(1000);
    assert_eq!(shell.ok("cat log --from 400 --to 403"), lines(400..403));
    assert_eq!(shell.ok("cat log --from 5000"), "");
    shell.ok("trim log --before 555");
    assert_eq!(shell.ok("cat log"), lines(555..1000));
    shell.fails("cat log --from 12", 3, "offset 12 is gone: the log starts at 555");
    shell.fails("cat log --from 700 --to 600", 2, "is after");
}

#[test]
fn since_takes_a_span_a_date_or_milliseconds() {
    let shell = Shell::new();
    let input = "{\"value\":\"old\",\"timestamp\":1000}\n{\"value\":\"2020\",\"timestamp\":1600000000000}\n{\"value\":\"now\"}";
    shell.feed("append log --format json", input);
    for (since, expected) in [
        ("1d", "now\n"),
        ("2020-01-01T00:00:00Z", "2020\nnow\n"),
        ("2021-01-01", "now\n"),
        ("1001", "2020\nnow\n"),
    ] {
        assert_eq!(shell.ok(&format!("cat log --since {since}")), expected);
    }
    shell.fails("cat log --since yesterday", 2, "how long ago");
}

#[test]
fn since_counts_the_offset_of_a_time() {
    let shell = Shell::new();
    // Each hour of 2026-01-31, in UTC.
    let record = |hour: i64| {
        format!(
            "{{\"value\":\"line {hour}\",\"timestamp\":{}}}\n",
            1_769_817_600_000 + hour * 3_600_000
        )
    };
    shell.feed("append log --format json", (0..24).map(record).collect::<String>());
    for (since, hour) in [
        ("2026-01-31T08:00:00.000+05:00", 3),
        ("2026-01-31T08:00:00-08:00", 16),
        ("2026-01-31T08:00:00", 8),
        ("@1769828400", 3),
    ] {
        assert_eq!(shell.ok(&format!("cat log --since {since}")), lines(hour..24), "{since}");
    }
    shell.fails("cat log --since 2026-01-31T08:00:00.000PKT", 2, "with its offset");
}

#[test]
fn an_address_with_a_missing_or_wrong_scheme_makes_no_directory() {
    let (shell, address) = (Shell::with_log(1), tidelog_testkit::free_address());
    for name in ["{}", "{},{}", "tcp://{}", "tidelog:/{}", "tidelog//{}"] {
        for command in [
            "append {}",
            "cat {}",
            "cursor list {}",
            "backup log {}",
            "repair log --from {}",
            "recover {} --accept-loss",
            "serve {} --listen 127.0.0.1:0",
            "status {}",
        ] {
            let line = command.replace("{}", name).replace("{}", &address);
            shell.fails(&line, 2, "tidelog://HOST:PORT");
        }
    }
    assert_eq!(std::fs::read_dir(&shell.0).unwrap().count(), 1);
    assert_eq!(shell.feed(&format!("append ./{address}"), "meant").code, 0);
    assert_eq!(shell.ok(&format!("cat {address}")), "meant\n");
}

#[test]
fn help_and_errors_explain_the_units_that_are_easily_confused() {
    let shell = Shell::with_log(1);
    for command in ["--help", "trim --help", "serve --help", "cursor set --help"] {
        let help = shell.ok(command);
        assert!(help.contains("m is minutes, and M is months") && help.contains("1024s"), "{help}");
    }
    shell.fails("trim log --max-age 6", 2, "M is months");
    shell.fails("trim log --max-bytes 1,5GB", 2, "MB is 1000 kB");
    shell.fails("trim log --max-age 6m", 0, "older than 6 minutes");
}

#[test]
fn follow_prints_entries_as_another_process_appends_and_commits_its_cursor() {
    let shell = Shell::with_log(1);
    let mut cat = shell.start("cat log --follow --cursor mailer --to 40");
    let mut append = shell.start("append log --segment-bytes 300");
    for number in 0..40 {
        assert_eq!(cat.line(), format!("line {number}"));
        writeln!(append.input, "line {}", number + 1).unwrap();
    }
    assert!(cat.process.wait().success());
    assert_eq!(shell.stat()["cursors"]["mailer"], 40);
}

#[test]
fn a_closed_pipe_ends_cat_quietly_and_its_cursor_skips_nothing() {
    let shell = Shell::with_log(100_000);
    let mut cat = shell.start("cat log --cursor mailer");
    assert_eq!(cat.line(), "line 0");
    drop(cat.output);
    let mut messages = String::new();
    cat.process.0.stderr.take().unwrap().read_to_string(&mut messages).unwrap();
    assert_eq!((cat.process.wait().code(), &messages[..]), (Some(0), ""));
    assert!(shell.ok("cat log --cursor mailer").lines().count() > 80_000);
}

#[test]
fn no_command_but_append_makes_a_log() {
    let shell = Shell::new();
    std::fs::create_dir(shell.path("empty")).unwrap();
    let commands = [
        "cat {}",
        "stat {}",
        "cursor set {} mailer --to 0",
        "verify {}",
        "repair {}",
        "trim {} --before 1",
        "truncate {} --from 0",
        "compact {}",
        "backup {} copy",
    ];
    for command in commands {
        for dir in ["empty", "missing"] {
            shell.fails(&command.replace("{}", dir), 2, "holds no log");
        }
    }
    assert_eq!(std::fs::read_dir(&shell.0).unwrap().count(), 1);
    assert_eq!(std::fs::read_dir(shell.path("empty")).unwrap().count(), 0);
}

#[test]
fn stat_lists_segments_that_join_up_and_shows_names_as_text() {
    let shell = Shell::with_log(1000);
    shell.ok("cat log --to 7 --cursor \x1b[2J\n");
    let (stat, mut next, mut bytes) = (shell.stat(), 0, 0);
    for segment in stat["segments"].as_array().unwrap() {
        let size =
            shell.path("log").join(segment["file"].as_str().unwrap()).metadata().unwrap().len();
        assert!(
            segment["first_offset"] == next && segment["bytes"] == size && size <= 4096,
            "{segment}"
        );
        (next, bytes) = (segment["next_offset"].as_u64().unwrap(), bytes + size);
    }
    assert!(
        stat["next_offset"] == next && stat["high_watermark"] == 1000 && stat["bytes"] == bytes
    );
    let text = shell.ok("stat log");
    assert!(text.contains("\"\\u{1b}[2J\\n\" at 7, 993 behind"), "{text}");
    assert!(!text.contains('\x1b') && !shell.ok("cursor list log").contains('\x1b'));
}

#[test]
fn stat_forecasts_nothing_from_one_burst() {
    let shell = Shell::with_log(1000);
    let text = shell.ok("stat log");
    assert!(
        text.contains("a forecast needs an hour of appends") && !text.contains("full in"),
        "{text}"
    );
    assert!(shell.stat()["days_until_full"].is_null());
}
