//! One writer has a directory, acknowledges only into its files, and keeps their owner and mode.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use log_segment::disk::{Disk, OsDisk};

use crate::fixture::*;
use crate::hooked::{Call, hooked};

/// A log of three entries in `log` under a temporary directory, with room allocated after them.
fn busy() -> (tempfile::TempDir, Options, Log) {
    let (root, options) = real();
    let options = options.background(false);
    let log = filled(&options, root.path().join("log"), 3);
    (root, options, log)
}

/// Every file and directory below `dir`.
fn paths(dir: &Path) -> Vec<PathBuf> {
    let inside = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    inside.flat_map(|path| paths(&path).into_iter().chain([path])).collect()
}

fn contents(dir: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let files = paths(dir).into_iter().filter(|path| !path.ends_with("lock"));
    files.map(|path| (path.clone(), fs::read(path).ok())).collect()
}

#[test]
fn a_second_writer_changes_nothing_even_if_the_lock_file_was_deleted() {
    let (_root, options, log) = busy();
    let dir = log.path();
    let unfinished = log.checkpoint(3).unwrap();
    let tools: [&dyn Fn() -> Result<()>; 3] = [
        &|| options.open(dir).map(drop),
        &|| options.open_replica(dir, log.id()).map(drop),
        &|| repair(dir, None, true, &options).map(drop),
    ];
    for tool in tools {
        let _ = fs::remove_file(dir.join("lock"));
        let before = contents(dir);
        assert_eq!(kind(tool()), ErrorKind::Locked);
        assert!(contents(dir) == before);
    }
    unfinished.commit().unwrap();
    fill(&log, 1);
    assert_holds(&log, 0..4);
}

#[test]
fn a_manifest_is_not_rebuilt_under_a_writer_whose_lock_file_was_deleted() {
    for lost in ["manifest", "marks"] {
        let (_root, options, log) = busy();
        ["lock", lost].iter().for_each(|name| fs::remove_file(log.path().join(name)).unwrap());
        let before = contents(log.path());
        assert_eq!(kind(repair(log.path(), None, true, &options)), ErrorKind::Locked);
        assert!(contents(log.path()) == before);
    }
}

/// The first release locks `lock` and `marks`, and not the directory.
#[test]
fn the_lock_on_the_marks_alone_keeps_a_second_writer_from_changing_anything() {
    let (_root, options, log) = busy();
    let (dir, segment) = (log.path(), segments(&log).remove(0).0);
    log.close().unwrap();
    let _writer = OsDisk.try_lock(&dir.join("marks")).unwrap().unwrap();
    File::options().write(true).open(segment).unwrap().set_len(1000).unwrap();
    let before = contents(dir);
    assert_eq!(kind(options.open(dir)), ErrorKind::Locked);
    assert!(contents(dir) == before);
}

type Mishap = fn(&Path);

fn replace_with_a_copy(path: &Path) {
    fs::copy(path, path.with_extension("copy")).unwrap();
    fs::rename(path.with_extension("copy"), path).unwrap();
}

const TO_A_FILE: [(&str, Mishap); 4] = [
    ("deleted", |path| fs::remove_file(path).unwrap()),
    ("renamed", |path| fs::rename(path, path.with_extension("1")).unwrap()),
    ("replaced", replace_with_a_copy),
    ("shortened", |path| File::options().write(true).open(path).unwrap().set_len(100).unwrap()),
];

#[test]
fn no_append_is_acknowledged_into_a_file_that_is_no_longer_the_logs() {
    let mut acknowledged = Vec::new();
    // 2,000 entries make the segment grow, and 9,000 make it roll, which edits the manifest.
    let cases =
        [("segment", 1), ("segment", 2000), ("segment", 9000), ("manifest", 9000), ("marks", 9000)];
    for (name, count) in cases {
        for (what, mishap) in TO_A_FILE {
            let (root, options) = real();
            let log = filled(&options.background(false).segment_bytes(200_000), &root, 3);
            let file =
                if name == "segment" { segments(&log).remove(0).0 } else { log.path().join(name) };
            mishap(&file);
            // Each sync writes the marks whole, and a roll leaves the old segment behind.
            let is_harmless =
                (name, what) == ("marks", "shortened") || (name, count) == ("segment", 9000);
            match log.append_batch(&batch_of(3..3 + count)) {
                Ok(_) if is_harmless => {
                    let reader = Options::new().read_only(true).open(&root).unwrap();
                    assert_holds(&reader, 3..3 + count);
                }
                Ok(_) => acknowledged.push(format!("{count} entries, {name} {what}")),
                Err(error) => {
                    assert!(error.to_string().contains(file.to_str().unwrap()), "{error}");
                    assert_eq!(kind(log.append(b"")), ErrorKind::Io);
                }
            }
        }
    }
    assert_eq!(acknowledged, [""; 0]);
}

#[test]
fn a_lost_manifest_or_marks_file_stops_appends_within_ten_milliseconds() {
    for (name, is_deleted) in [("manifest", true), ("manifest", false), ("marks", true)] {
        let (disk, options) = simulated();
        let (log, file) = (filled(&options, DIR, 3), format!("{DIR}/{name}"));
        if is_deleted {
            disk.delete(&file)
        } else {
            disk.shorten(&file, 100)
        }
        disk.set_time(NOW + 10);
        let error = log.append(b"").unwrap_err();
        assert!(error.to_string().contains(&file), "{error}");
    }
}

#[test]
fn a_busy_writer_makes_one_check_for_each_sync() {
    let (disk, calls) = (SimDisk::new(1), Arc::new(Mutex::new(Vec::new())));
    let options = hooked(&disk, {
        let calls = calls.clone();
        move |call, _| {
            calls.lock().unwrap().push(call.clone());
            Ok(())
        }
    });
    let log = filled(&options, DIR, 1);
    calls.lock().unwrap().clear();
    fill(&log, 1);
    let calls = calls.lock().unwrap().clone();
    assert!(
        matches!(calls[..], [Call::Inspect, Call::Write(_), Call::Sync, Call::Write(_)]),
        "{calls:?}"
    );
}

#[test]
fn a_segment_that_was_emptied_in_place_is_noticed_though_writes_make_it_long_again() {
    let (root, options) = real();
    // The larger entry fills the segment to its last byte.
    for count in [1, 778] {
        let log =
            filled(&options.clone().background(false), root.path().join(count.to_string()), 0);
        log.append(&[7; 20]).unwrap();
        File::create(segments(&log).remove(0).0).unwrap();
        assert_eq!(kind(log.append(&vec![7; count])), ErrorKind::OutcomeUnknown);
    }
}

#[test]
fn a_writer_that_does_not_wait_for_syncs_learns_that_its_segment_is_gone() {
    let (disk, options) = simulated();
    let log = filled(&options.sync_mode(SyncMode::Manual), DIR, 1);
    disk.delete(segments(&log).remove(0).0);
    assert!(log.maintain().is_err());
    assert_eq!(kind(log.append(b"")), ErrorKind::Io);
}

#[test]
fn a_writer_whose_directory_was_taken_away_leaves_the_next_log_there_alone() {
    let mishaps: [Mishap; 2] = [
        |dir| fs::remove_dir_all(dir).unwrap(),
        |dir| fs::rename(dir, dir.with_extension("old")).unwrap(),
    ];
    let actions: [fn(&Log) -> Result<()>; 6] = [
        |log| log.append(b"").map(drop),
        |log| log.append(&[0; 2000]).map(drop),
        |log| log.trim_before(3),
        |log| log.truncate_from(1),
        |log| log.checkpoint(3)?.commit(),
        |log| log.cursor("mailer")?.commit(1),
    ];
    for (mishap, action) in mishaps.iter().flat_map(|it| actions.map(|action| (it, action))) {
        let (_root, options, log) = busy();
        mishap(log.path());
        let next = filled(&options, log.path(), 20);
        let before = contents(next.path());
        assert!(action(&log).is_err());
        drop(log);
        assert!(contents(next.path()) == before);
    }
}

#[test]
fn a_new_file_that_was_tampered_with_while_it_was_written_replaces_nothing() {
    for (what, mishap) in TO_A_FILE {
        let (_root, _, log) = busy();
        checkpoint(&log, 1, b"state");
        let (before, mut writer) = (paths(log.path()), log.checkpoint(3).unwrap());
        writer.write_all(&[7; 100_000]).unwrap();
        mishap(&paths(log.path()).into_iter().find(|path| !before.contains(path)).unwrap());
        assert_eq!(kind(writer.commit()), ErrorKind::Io, "{what}");
        assert_eq!(log.verify().unwrap().damage, []);
    }
}

/// Gives `dir` and all in it these modes, and another owner if this process may. Returns the owner.
fn hand_over(dir: &Path, file_mode: u32, dir_mode: u32) -> (u32, u32) {
    for path in paths(dir).into_iter().chain([dir.to_owned()]) {
        let _ = chown(&path, Some(4321), Some(4322));
        let mode = if path.is_dir() { dir_mode } else { file_mode };
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
    dir.metadata().map(|it| (it.uid(), it.gid())).unwrap()
}

#[track_caller]
fn assert_owned(dir: &Path, owner: (u32, u32), file_mode: u32, dir_mode: u32) {
    for path in paths(dir).into_iter().chain([dir.to_owned()]) {
        let (it, mode) =
            (path.metadata().unwrap(), if path.is_dir() { dir_mode } else { file_mode });
        assert_eq!(((it.uid(), it.gid()), it.mode() & 0o777), (owner, mode), "{path:?}");
    }
}

#[test]
fn new_files_take_the_owner_and_mode_of_the_log() {
    for (file_mode, dir_mode) in [(0o600, 0o755), (0o660, 0o770)] {
        let (root, options, log) = busy();
        let (dir, copy) = (log.path(), root.path().join("copy"));
        log.close().unwrap();
        ["lock", "reserve"].iter().for_each(|name| fs::remove_file(dir.join(name)).unwrap());
        let owner = hand_over(dir, file_mode, dir_mode);

        let reader = options.clone().read_only(true).open(dir).unwrap();
        reader.cursor("mailer").unwrap().commit(2).unwrap();
        let log = options.open(dir).unwrap();
        log.append(&[0; 40_000]).unwrap();
        (0..40).for_each(|_| _ = put(&log, "key", Some("value")));
        (0..30).for_each(|_| checkpoint(&log, 40, b"state"));
        log.compact().unwrap();
        backup(&log, &copy, &options).unwrap();
        log.close().unwrap();
        Register::open(Arc::new(OsDisk), dir.join("node"), 8).unwrap().write(b"").unwrap();
        OsDisk.try_lock(&dir.join("node.lock")).unwrap();
        filled(&options, dir.join("journal"), 1);
        assert_owned(dir, owner, file_mode, dir_mode);
        assert_owned(&copy, owner, file_mode, dir_mode);

        for name in ["manifest", "marks", "lock"] {
            fs::remove_file(dir.join(name)).unwrap();
        }
        assert!(!repair(dir, None, true, &options).unwrap().kept_aside.is_empty());
        assert_owned(dir, owner, file_mode, dir_mode);
    }
}

#[test]
fn a_log_that_is_made_in_an_empty_directory_belongs_to_its_owner() {
    let (dir, options) = real();
    let owner = hand_over(dir.path(), 0o600, 0o700);
    filled(&options, &dir, 1);
    for file in paths(dir.path()).iter().map(|path| path.metadata().unwrap()) {
        assert_eq!((file.uid(), file.gid()), owner);
    }
}

#[test]
fn a_backup_into_an_open_directory_is_as_private_as_a_log_that_its_directory_guards() {
    let (root, options, log) = busy();
    let (owner, copy) = (hand_over(log.path(), 0o644, 0o700), root.path().join("copy"));
    fs::create_dir(&copy).unwrap();
    fs::set_permissions(&copy, Permissions::from_mode(0o755)).unwrap();
    backup(&log, &copy, &options).unwrap();
    for file in paths(&copy).iter().map(|path| path.metadata().unwrap()) {
        assert_eq!(((file.uid(), file.gid()), file.mode() & 0o777), (owner, 0o600));
    }
}
