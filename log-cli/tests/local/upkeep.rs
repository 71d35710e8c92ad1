use serde_json::Value;

use crate::shell::{Shell, lines};

/// Flips a bit in the last entry of the second segment, and says which file and offset that is.
fn damage(shell: &Shell) -> (String, u64) {
    let segment = shell.stat()["segments"][1].clone();
    let file = segment["file"].as_str().unwrap();
    tidelog_testkit::flip_byte(
        &shell.path("log").join(file),
        segment["bytes"].as_u64().unwrap() - 1,
    )
    .unwrap();
    (file.into(), segment["next_offset"].as_u64().unwrap() - 1)
}

#[test]
fn damage_is_named_and_then_repaired_from_a_backup() {
    let shell = Shell::with_log(1000);
    shell.ok("backup log copy");
    assert!(shell.ok("verify log").starts_with("1000 good entries"));
    let (file, offset) = damage(&shell);
    let cat = shell.fails("cat log", 4, &format!("{file}\" is damaged at offset {offset}"));
    assert_eq!(cat.out, lines(0..offset).as_bytes());
    assert_eq!(shell.ok(&format!("cat log --from {}", offset + 1)), lines(offset + 1..1000));
    let report: Value =
        serde_json::from_slice(&shell.fails("verify log --json", 4, &file).out).unwrap();
    assert!(
        report["entries"] == 999
            && report["damage"][0]["file"] == file
            && report["damage"][0]["first_offset"] == offset
    );
    shell.fails("backup log another", 4, &file);
    shell.fails("repair log", 4, "--accept-loss");
    shell.ok("repair log --from copy");
    assert_eq!(shell.ok("cat log"), lines(0..1000));
}

#[test]
fn accepting_loss_says_what_was_lost_and_keeps_the_original() {
    let shell = Shell::with_log(1000);
    let (file, offset) = damage(&shell);
    let original = std::fs::read(shell.path("log").join(&file)).unwrap();
    shell.fails("repair log --accept-loss", 0, &format!("LOST offsets {offset}..{}", offset + 1));
    assert_eq!(shell.ok("cat log"), lines(0..offset) + &lines(offset + 1..1000));
    assert!(std::fs::read(shell.path(&format!("log/{file}.damaged-1"))).unwrap() == original);
}

#[test]
fn repair_does_not_call_a_trimmed_log_whole_once_its_checkpoint_is_lost() {
    let shell = Shell::with_log(10);
    let log = log_segment::Log::open(shell.path("log")).unwrap();
    log.checkpoint(8).unwrap().commit().unwrap();
    log.trim_before(8).unwrap();
    log.close().unwrap();
    let files = std::fs::read_dir(shell.path("log")).unwrap().map(|file| file.unwrap().path());
    let mut checkpoints =
        files.filter(|path| path.extension().is_some_and(|it| it == "checkpoint"));
    std::fs::write(checkpoints.next().unwrap(), "damage").unwrap();

    let said = shell.fails("repair log --accept-loss", 0, "LOST the checkpoint at 8").err;
    assert!(said.contains("LOST the state below offset 8") && !said.contains("whole"), "{said}");
}

#[test]
fn trim_goes_by_size_or_age() {
    let shell = Shell::with_log(2000);
    shell.fails("trim log", 2, "--before");
    shell.fails("trim log --before 2001", 2, "the log ends at 2000");
    shell.ok("trim log --max-age 1d");
    assert_eq!(shell.stat()["first_offset"], 0);
    shell.ok("trim log --max-bytes 10KiB");
    assert!((6144..=10240).contains(&shell.stat()["bytes"].as_u64().unwrap()));
    shell.ok("trim log --max-age 0s");
    assert_eq!(shell.stat()["first_offset"], 2000);
}

#[test]
fn truncate_passes_a_cursor_only_when_told_to() {
    let shell = Shell::with_log(1000);
    shell.ok("cat log --cursor mailer --to 600");
    shell.fails("truncate log --from 555", 1, "cursor \"mailer\" is at 600");
    shell.ok("truncate log --from 555 --discard");
    assert_eq!(shell.feed("append log --print-offsets", "line 555").out, b"555\n");
    assert_eq!(shell.ok("cat log --cursor mailer"), lines(0..556));
}

#[test]
fn compact_keeps_the_newest_of_each_key() {
    let shell = Shell::new();
    let record = |number| format!("{{\"key\":\"{}\",\"value\":\"{number}\"}}\n", number % 3);
    shell.feed(
        "append log --format json",
        (0..9).map(record).collect::<String>() + "{\"key\":\"1\",\"value\":null}",
    );
    shell.ok("compact log");
    assert_eq!(shell.ok("cat log"), "6\n8\n\n");
    shell.ok("compact log --tombstone-grace 0s");
    assert_eq!(shell.ok("cat log"), "6\n8\n");
}

#[test]
fn pack_shrinks_an_old_log_and_stat_shows_both_sizes() {
    let shell = Shell::new();
    shell.feed("append log", lines(0..20_000));
    let before = shell.stat();
    assert_eq!(before["uncompressed_bytes"], before["bytes"]);
    shell.fails("pack log", 0, "packed ");
    let after = shell.stat();
    assert!(after["bytes"].as_u64() < before["bytes"].as_u64().map(|bytes| bytes / 8), "{after}");
    assert!(after["uncompressed_bytes"].as_u64() >= before["bytes"].as_u64());
    assert!(shell.ok("stat log").contains("\nuncompressed "));
    assert_eq!(shell.ok("cat log --last 2"), lines(19_998..20_000));
    assert!(shell.ok("verify log").starts_with("20000 good entries"));
    shell.fails("pack nothing", 2, "nothing");
}

#[test]
fn a_directory_remembers_the_compression_that_append_was_given() {
    let shell = Shell::new();
    shell.fails("append log --compression brotli", 2, "choose none, lz4 or zstd");
    shell.feed("append log --compression ZSTD", "");
    shell.feed("append log", lines(0..20_000));
    let stat = shell.stat();
    assert_eq!(stat["compression"], "zstd");
    assert!(stat["bytes"].as_u64() < stat["uncompressed_bytes"].as_u64().map(|it| it * 2 / 3));
    assert_eq!(shell.ok("cat log"), lines(0..20_000));
}
