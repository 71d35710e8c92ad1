use std::io::{Read, Write};

use crate::fixture::*;
use crate::hooked::with_bad_range;

fn latest(log: &Log) -> Result<Option<(u64, Vec<u8>)>> {
    Ok(log.latest_checkpoint()?.map(|it| (it.offset().0, it.read().unwrap().to_vec())))
}

fn checkpoint_files(disk: &SimDisk) -> Vec<std::path::PathBuf> {
    let paths = disk.files().into_iter().map(|(path, _)| path);
    paths.filter(|path| path.extension().is_some_and(|it| it == "checkpoint")).collect()
}

#[test]
fn a_checkpoint_of_any_size_streams_back() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 1);
    assert_eq!(latest(&log).unwrap(), None);
    for size in [0, 1, 65_535, 65_536, 65_537, 200_000] {
        let state: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        checkpoint(&log, 1, &state);
        let (saved, mut streamed) = (log.latest_checkpoint().unwrap().unwrap(), Vec::new());
        saved.reader().read_to_end(&mut streamed).unwrap();
        assert_eq!((saved.size(), &streamed), (size as u64, &state));
        assert_eq!(saved.read_at(65_530, 10).unwrap(), state[size.min(65_530)..size.min(65_540)]);
    }
    assert_eq!(checkpoint_files(&disk).len(), 2);
}

#[test]
fn a_half_written_or_damaged_checkpoint_yields_to_the_one_before_while_the_log_reaches_it() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 30);
    checkpoint(&log, 10, b"older");
    checkpoint(&log, 20, b"newer");
    let mut unfinished = log.checkpoint(30).unwrap();
    unfinished.write_all(&[0; 100_000]).unwrap();
    disk.kill();
    let log = options.open(DIR).unwrap();
    assert_eq!(latest(&log).unwrap(), Some((20, b"newer".into())));
    disk.flip_bit(&checkpoint_files(&disk)[1], 58 * 8);
    assert_eq!(latest(&log).unwrap(), Some((10, b"older".into())));
    log.trim_before(11).unwrap();
    assert_eq!(kind(latest(&log)), ErrorKind::Damaged);
    checkpoint_files(&disk).iter().for_each(|path| disk.delete(path));
    assert_eq!(kind(latest(&log)), ErrorKind::Damaged);
}

#[test]
fn a_checkpoint_is_only_installed_for_entries_that_stand() {
    let (disk, options) = simulated();
    let log = filled(&options.sync_mode(SyncMode::Manual), DIR, 5);
    assert_eq!(kind(log.checkpoint(6)), ErrorKind::InvalidInput);
    let overtaken = log.checkpoint(5).unwrap();
    log.truncate_from(4).unwrap();
    fill(&log, 2);
    assert_eq!(kind(overtaken.commit()), ErrorKind::Conflict);
    fill(&log, 1);
    checkpoint(&log, 7, b"");
    assert_eq!((log.high_watermark(), checkpoint_files(&disk).len()), (Offset(7), 1));
    assert_eq!(kind(log.checkpoint(3).unwrap().commit()), ErrorKind::Conflict);
}

#[test]
fn truncation_refuses_to_pass_a_checkpoint_or_cursor_or_discards_them_first() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 30);
    checkpoint(&log, 10, b"older");
    checkpoint(&log, 20, b"newer");
    for (name, offset) in [("behind", 15), ("ahead", 25)] {
        log.cursor(name).unwrap().commit(offset).unwrap();
    }
    assert!(log.truncate_from(24).unwrap_err().to_string().contains("cursor \"ahead\" is at 25"));
    assert!(log.truncate_from(19).unwrap_err().to_string().contains("checkpoint is at 20"));
    assert_holds(&log, 0..30);
    log.truncate_discarding(15).unwrap();
    disk.power_cut();
    let log = options.open(DIR).unwrap();
    assert_eq!(latest(&log).unwrap(), Some((10, b"older".into())));
    assert_eq!(log.cursors().unwrap(), [("behind".into(), Offset(15))]);
}

#[test]
fn a_cursor_moves_only_when_committed_and_only_from_where_it_is_expected() {
    let (dir, options) = real();
    let log = filled(&options, &dir, 9);
    let cursor = options.read_only(true).open(&dir).unwrap().cursor("mailer").unwrap();
    assert_eq!(cursor.offset().unwrap(), None);
    cursor.commit_if(None, 4).unwrap();
    assert_eq!(kind(cursor.commit_if(None, 5)), ErrorKind::Conflict);
    assert_eq!(kind(cursor.commit(10)), ErrorKind::InvalidInput);
    cursor.commit_if(Some(Offset(4)), 9).unwrap();
    assert_eq!(log.cursor("mailer").unwrap().offset().unwrap(), Some(Offset(9)));
    cursor.delete().unwrap();
    assert_eq!(log.cursors().unwrap(), []);
}

#[test]
fn any_text_names_a_cursor_and_stays_inside_the_directory() {
    let (root, options) = real();
    let log = options.open(root.path().join("log")).unwrap();
    let mut names = ["../../x", "a/b", "%41", "A", ".", "\0\n", &"é".repeat(40)].map(String::from);
    names.iter().for_each(|name| log.cursor(name).unwrap().commit(0).unwrap());
    names.sort();
    assert_eq!(log.cursors().unwrap(), names.map(|name| (name, Offset(0))));
    assert_eq!(std::fs::read_dir(&root).unwrap().count(), 1);
    assert_eq!(
        [kind(log.cursor("")), kind(log.cursor(&"x".repeat(81)))],
        [ErrorKind::InvalidInput; 2]
    );
}

fn receive(replica: &Replica, offset: u64, state: &[u8]) -> Result<()> {
    let mut writer = replica.incoming_checkpoint(Offset(offset))?;
    writer.write_all(state)?;
    writer.commit()
}

#[test]
fn a_damaged_checkpoint_is_replaced_by_one_at_its_offset_or_an_older_one() {
    for (offset, harm) in
        [20, 15].into_iter().flat_map(|at| ["flip", "delete", "EIO"].map(|it| (at, it)))
    {
        let (disk, mut options) = simulated();
        let replica = replica_of(&options, DIR, 30);
        assert_eq!(replica.check_checkpoint().unwrap(), None);
        checkpoint(replica.log(), 10, b"old");
        checkpoint(replica.log(), 20, b"new");
        assert_eq!(replica.check_checkpoint().unwrap(), None);
        assert_eq!(kind(receive(&replica, 15, b"fetched")), ErrorKind::Conflict);
        drop(replica);
        match (harm, checkpoint_file(&disk, 20)) {
            ("flip", file) => disk.flip_bit(file, 57 * 8),
            ("delete", file) => disk.delete(file),
            (_, file) => options = with_bad_range(&disk, file, 0..512),
        }
        let replica = replica_of(&options, DIR, 0);
        assert_eq!(replica.check_checkpoint().unwrap(), Some(Offset(20)));
        assert_eq!(kind(receive(&replica, 5, b"fetched")), ErrorKind::Conflict);

        receive(&replica, offset, b"fetched").unwrap();
        assert_eq!(replica.check_checkpoint().unwrap(), None);
        assert_eq!(latest(replica.log()).unwrap(), Some((offset, "fetched".into())));
        assert_eq!(replica.log().verify().unwrap().damage, []);
        disk.delete(checkpoint_file(&disk, offset));
        assert_eq!(latest(replica.log()).unwrap(), Some((10, "old".into())));
    }
}

#[test]
fn a_checkpoint_that_the_log_no_longer_reaches_replaces_no_damaged_one() {
    let (disk, options) = simulated();
    let replica = replica_of(&options, DIR, 30);
    checkpoint(replica.log(), 20, b"new");
    replica.log().trim_before(18).unwrap();
    disk.delete(checkpoint_file(&disk, 20));
    assert_eq!(kind(receive(&replica, 15, b"fetched")), ErrorKind::Gone);
    assert_eq!(replica.check_checkpoint().unwrap(), Some(Offset(20)));
}

#[test]
fn a_checkpoint_from_before_a_dropped_tombstone_replaces_no_damaged_one() {
    let (disk, options) = simulated();
    let replica = replica_of(&options, DIR, 12);
    put(replica.log(), "key", None);
    fill(replica.log(), 20);
    replica.set_high_watermark(Offset(33)).unwrap();
    checkpoint(replica.log(), 30, b"new");
    let rule = Compaction::new().tombstone_grace(std::time::Duration::ZERO);
    replica.compact(&rule, Offset::MAX).unwrap();
    disk.delete(checkpoint_file(&disk, 30));
    assert_eq!(kind(receive(&replica, 12, b"fetched")), ErrorKind::Conflict);
    receive(&replica, 13, b"fetched").unwrap();
}
