use std::io::Write;

use serde_json::{Value, json};

use crate::shell::{Shell, lines};

fn list(shell: &Shell) -> Value {
    serde_json::from_str(&shell.ok("cursor list log --json")).unwrap()
}

#[test]
fn cursors_are_set_listed_and_deleted_beside_a_writer() {
    let shell = Shell::with_log(100);
    shell.ok("trim log --before 10");
    let mut writer = shell.start("append log --print-offsets");
    writeln!(writer.input, "line 100").unwrap();
    assert_eq!(writer.line(), "100");

    for (place, offset) in
        [("--to start", 10), ("--to end", 101), ("--since 1d", 10), ("--to 70", 70)]
    {
        shell.ok(&format!("cursor set log mailer {place}"));
        assert_eq!(
            list(&shell),
            json!([{"name": "mailer", "offset": offset, "lag": 101 - offset}])
        );
    }
    shell.fails("cursor set log mailer --to 9", 3, "the log starts at 10");
    shell.fails("cursor set log mailer --to 102", 2, "the log ends at 101");
    shell.fails("cursor set log mailer --to last", 2, "start or end");
    shell.fails("cursor set log mailer", 2, "--to");
    assert_eq!(shell.ok("cat log --cursor mailer"), lines(70..101));
    shell.fails("cursor delete log mailre", 2, "there is no cursor \"mailre\"");
    shell.ok("cursor delete log mailer");
    assert_eq!(list(&shell), json!([]));
}

#[test]
fn a_damaged_cursor_can_be_deleted() {
    let shell = Shell::with_log(1);
    shell.ok("cursor set log mailer --to end");
    std::fs::write(shell.path("log/cursors/mailer.cursor"), "damage").unwrap();
    shell.fails("cursor list log", 4, "mailer.cursor");
    shell.ok("cursor delete log mailer");
    assert_eq!(list(&shell), json!([]));
}

#[test]
fn trim_and_stat_name_what_holds_retention_back() {
    let shell = Shell::with_log(2000);
    shell.ok("cat log --cursor forgotten --to 1");
    shell.fails("trim log --max-bytes 1", 0, "held back by the cursor \"forgotten\" at 1");
    assert!(shell.ok("stat log").contains("held back by the cursor \"forgotten\" at 1"));
    let hold = json!({"kind": "cursor", "name": "forgotten", "offset": 1});
    assert_eq!(shell.stat()["retention_held_by"], hold);
    shell.ok("cursor delete log forgotten");

    let log = log_segment::Log::open(shell.path("log")).unwrap();
    log.checkpoint(1000).unwrap().commit().unwrap();
    log.close().unwrap();
    shell.fails("trim log --max-age 0s", 0, "held back by the checkpoint at 1000");
    assert_eq!(shell.stat()["retention_held_by"]["kind"], "checkpoint");

    shell.feed("append whole", lines(0..2000));
    shell.fails("trim whole --max-bytes 1", 0, "held back by whole segments");
}
