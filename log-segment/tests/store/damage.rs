use std::collections::BTreeMap;

use crate::fixture::*;

#[test]
fn a_flipped_bit_before_acknowledged_entries_is_reported_and_nothing_is_cut() {
    // In the header's checksum, the top of its length, the table, and the value.
    for at in [0, 11, 53, 80] {
        let (disk, options) = simulated();
        let log = filled(&options, DIR, 8);
        let file = flip_in_batch(&disk, &log, 3, at);
        disk.kill();
        let log = options.open(DIR).unwrap();
        let damage = first_damage(&log);
        assert_eq!((&damage.file, &damage.offsets), (&file, &span(3..4)));
        assert_eq!(log.verify().unwrap().damage, [damage]);
        assert_eq!(kind(log.get(3)), ErrorKind::Damaged);
        fill(&log, 2);
        assert_holds(&log, 0..3);
        assert_holds(&log, 4..10);
    }
}

#[test]
fn a_reader_never_steps_over_damage_but_a_loop_over_it_ends() {
    let (disk, options) = simulated();
    let log = options.open(DIR).unwrap();
    log.append_batch(&batch_of(0..9)).unwrap();
    let (path, segment) = segments(&log).remove(0);
    disk.flip_bit(path, (segment.bytes - 100) * 8);
    let mut reader = log.read(..).unwrap();
    for good in [6, 0] {
        let read: Vec<_> = reader.by_ref().collect();
        assert_eq!(
            read.iter().map(Result::is_ok).collect::<Vec<_>>(),
            [vec![true; good], vec![false]].concat()
        );
    }
    assert_eq!(first_damage(&log).offsets, span(6..7));
    assert_holds(&log, 7..9);
}

#[test]
fn a_missing_or_shortened_segment_is_reported_and_its_offsets_are_never_reused() {
    for (index, kept) in
        (0..3).flat_map(|index| [(index, None), (index, Some(0)), (index, Some(2))])
    {
        let (disk, options) = simulated();
        let (path, segment) = segments(&filled(&options, DIR, 24)).remove(index);
        match kept {
            Some(batches) => disk.shorten(&path, HEADER_BYTES + batches * BATCH_BYTES),
            None => disk.delete(&path),
        }
        let missing = segment.first_offset.0 + kept.unwrap_or(0)..segment.next_offset.0;
        for options in [options.clone().read_only(true), options.clone(), options.clone()] {
            let log = options.open(DIR).unwrap();
            let damage = first_damage(&log);
            assert_eq!((&damage.file, damage.offsets), (&path, span(missing.clone())));
            assert_eq!(log.verify().unwrap().damage[0].offsets, span(missing.clone()));
            assert_holds(&log, 0..missing.start);
            assert_holds(&log, missing.end..24);
        }
        assert_eq!(options.open(DIR).unwrap().append(b"").unwrap(), Offset(24));
    }
}

#[test]
fn a_shortened_segment_is_an_error_not_a_bus_error_under_a_map() {
    let (dir, options) = real();
    let options = options.segment_bytes(20_000);
    let path = segments(&filled(&options, &dir, 250)).remove(0).0;
    std::fs::File::options().write(true).open(path).unwrap().set_len(HEADER_BYTES + 150).unwrap();
    assert_eq!(first_damage(&options.open(&dir).unwrap()).offsets.start, Offset(1));
}

#[test]
fn a_segment_of_another_log_is_damage_and_is_not_touched() {
    for index in 0..2 {
        let ((dir, options), other) = (real(), tempfile::tempdir().unwrap());
        let (path, segment) = segments(&filled(&options, &dir, 12)).remove(index);
        let foreign = std::fs::read(&segments(&filled(&options, &other, 14))[index].0).unwrap();
        std::fs::write(&path, &foreign).unwrap();
        let unlisted = dir.path().join("00000000000000000500-9.log");
        std::fs::write(&unlisted, &foreign).unwrap();
        let log = filled(&options, &dir, 1);
        assert_eq!(first_damage(&log).offsets, segment.first_offset..segment.next_offset);
        assert_holds(&log, 12..13);
        drop(log);
        assert!([path, unlisted].iter().all(|path| std::fs::read(path).unwrap() == foreign));
    }
}

#[test]
fn a_lost_manifest_or_marks_file_is_damage_not_an_empty_log() {
    for name in ["manifest", "marks"] {
        let (disk, options) = simulated();
        drop(filled(&options, DIR, 20));
        disk.delete(format!("{DIR}/{name}"));
        let before = disk.files();
        assert_eq!(kind(options.open(DIR)), ErrorKind::Damaged);
        assert_eq!(kind(repair(DIR, None, false, &options)), ErrorKind::Damaged);
        assert_eq!(disk.files(), before);
        repair(DIR, None, true, &options).unwrap();
        assert_holds(&filled(&options, DIR, 1), 0..21);
    }
}

#[test]
fn numbered_appends_are_refused_while_damage_hides_their_producers() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 3);
    let mut batch = batch_of(3..4);
    batch.set_producer(Producer { id: 1, sequence: 0 });
    log.append_batch(&batch).unwrap();
    backup(&log, "/copy", &options).unwrap();
    flip_in_batch(&disk, &log, 3, 0);
    drop(log);
    assert_eq!(kind(options.open(DIR).unwrap().append_batch(&batch)), ErrorKind::Damaged);
    repair(DIR, Some(&options.open("/copy").unwrap()), false, &options).unwrap();
    assert_eq!(options.open(DIR).unwrap().append_batch(&batch).unwrap(), span(3..4));
}

#[test]
fn a_newer_format_is_refused_and_its_files_stay_untouched() {
    let (dir, options) = real();
    drop(filled(&options, &dir, 3));
    let mut manifest = std::fs::read(dir.path().join("manifest")).unwrap();
    manifest[8] = 3;
    let checksum = crc32fast::hash(&manifest[..28]);
    manifest[28..32].copy_from_slice(&checksum.to_le_bytes());
    std::fs::write(dir.path().join("manifest"), manifest).unwrap();
    let files = || {
        let paths = std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), std::fs::read(path).unwrap())).collect::<BTreeMap<_, _>>()
    };
    let before = files();
    assert!(options.open(&dir).unwrap_err().to_string().contains("format version 3"));
    assert_eq!(kind(repair(&dir, None, true, &options)), ErrorKind::Unsupported);
    assert_eq!(files(), before);
}

/// All that a user can get out of a log.
fn everything(options: &Options) -> Result<String> {
    let log = options.open(DIR)?;
    let describe = |entry: Entry| {
        format!("{entry:?} {} {:?}", entry.timestamp(), entry.headers().collect::<Vec<_>>())
    };
    let entries = log.read(..)?.map(|entry| entry.map(describe)).collect::<Result<Vec<_>>>()?;
    let checkpoint = log.latest_checkpoint()?.map(|it| it.read().map(|state| (it.offset(), state)));
    let ends =
        (log.first_offset(), log.high_watermark(), log.next_offset(), log.offset_at(NOW + 1)?);
    Ok(format!(
        "{entries:?} {ends:?} {:?} {:?} {:?}",
        checkpoint.transpose()?,
        log.cursors()?,
        log.last_sequence(9)?
    ))
}

#[test]
fn any_flipped_byte_gives_the_right_data_or_a_damage_error() {
    let (disk, options) = simulated();
    drop(with_some_of_everything(options));
    flip_every_byte(&disk);
}

#[test]
fn any_flipped_byte_of_packs_and_compressed_batches_gives_the_right_data_or_a_damage_error() {
    let (disk, options) = simulated();
    let log = with_some_of_everything(options.compression(Compression::Zstd));
    let mut large = Batch::new();
    (0..3).for_each(|_| large.push(&[b'x'; 400]));
    log.append_batch(&large).unwrap();
    log.pack().unwrap();
    log.append_batch(&large).unwrap();
    assert!(segments(&log).last().unwrap().1.bytes < 400);
    drop(log);
    flip_every_byte(&disk);
}

fn with_some_of_everything(options: Options) -> Log {
    let options = options.segment_bytes(500);
    let log = filled(&options, DIR, 6);
    let mut batch = batch_of(6..8);
    batch.push(Record::new(b"old").key(b"k").headers(&[(b"h", b"v")]).timestamp(NOW + 5));
    batch.push(b"keyless");
    batch.set_producer(Producer { id: 9, sequence: 4 });
    log.append_batch(&batch).unwrap();
    put(&log, "k", None);
    log.compact().unwrap();
    log.append_batch(&batch_of(11..15)).unwrap();
    log.truncate_from(13).unwrap();
    fill(&log, 2);
    checkpoint(&log, 12, b"state");
    log.cursor("mailer").unwrap().commit(7).unwrap();
    log.trim_before(2).unwrap();
    log
}

fn flip_every_byte(disk: &SimDisk) {
    let expected = everything(&on(&disk.snapshot())).unwrap();

    let (mut right, mut reported) = (0, 0);
    // The reserve holds nothing.
    for (path, size) in disk.files().into_iter().filter(|(path, _)| !path.ends_with("reserve")) {
        for position in 0..size {
            let damaged = disk.snapshot();
            damaged.flip_bit(&path, position * 8 + position % 8);
            for options in [on(&damaged).read_only(true), on(&damaged)] {
                match everything(&options) {
                    Ok(seen) if seen == expected => right += 1,
                    Err(error) if error.kind() == ErrorKind::Damaged => {
                        let verified = options.open(DIR).and_then(|log| log.verify());
                        assert!(verified.is_err() || !verified.unwrap().damage.is_empty());
                        reported += 1;
                    }
                    outcome => panic!("byte {position} of {path:?}: {outcome:?}"),
                }
            }
        }
    }
    assert!(right > 1000 && reported > 1000, "{right} right, {reported} reported");
}
