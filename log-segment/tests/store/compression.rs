use std::time::Duration;

use crate::fixture::*;

#[test]
fn a_log_remembers_its_compression_and_may_mix_every_kind() {
    let options = simulated().1.segment_bytes(1 << 20);
    for codec in CODECS.into_iter().chain([Compression::None]) {
        drop(options.clone().compression(codec).open(DIR).unwrap());
        let log = options.open(DIR).unwrap();
        let before = log.stats().unwrap();
        fill_with_clicks(&log, 500, 500);
        let after = log.stats().unwrap();
        let plain = after.uncompressed_bytes - before.uncompressed_bytes;
        assert!(plain > 500 * click(0).len() as u64);
        assert_eq!(after.bytes - before.bytes < plain / 2, codec != Compression::None, "{codec}");
        assert_eq!(after.compression, codec);
    }
    let reader = options.read_only(true).open(DIR).unwrap();
    assert_holds_clicks(&reader, 0..2500);
    assert_holds_clicks(&reader, 499..1001);
    assert_eq!(reader.verify().unwrap().entries, 2500);
}

#[test]
fn a_log_stays_in_format_1_until_it_uses_something_new() {
    type Use = fn(&Options, &Log) -> Log;
    let uses: [Use; 3] = [
        |options, log| {
            log.close().unwrap();
            options.clone().compression(Compression::Lz4).open(log.path()).unwrap()
        },
        |_, log| log.pack().map(|()| log.clone()).unwrap(),
        |_, log| log.append_batch(&crate::kafka::sent(1, 0, 0)).map(|_| log.clone()).unwrap(),
    ];
    for use_something_new in uses {
        let (dir, options) = real();
        let log = filled(&options.clone().compression(Compression::None), &dir, 30);
        put(&log, "key", Some("old"));
        put(&log, "key", None);
        log.compact().unwrap();
        assert_eq!(format_of(&log), 1);
        assert_eq!(format_of(&use_something_new(&options, &log)), 2);
        log.close().unwrap();
        assert_eq!(format_of(&options.compression(Compression::None).open(&dir).unwrap()), 2);
    }
}

/// Takes a log through all that drops, copies or finds entries, and notes what it holds each time.
fn story(compression: Compression, packs: bool) -> Vec<String> {
    let (disk, options) = simulated();
    let compaction = Compaction::new().tombstone_grace(Duration::ZERO);
    let options = options.segment_bytes(9000).compaction(compaction).compression(compression);
    let (log, mut seen) = (options.open(DIR).unwrap(), Vec::new());
    let mut look = |log: &Log| {
        if packs {
            log.pack().unwrap();
        }
        for entry in log.read(..).unwrap().map(Result::unwrap) {
            let (offset, headers) = (entry.offset(), entry.headers().collect::<Vec<_>>());
            let (key, time) = (entry.key(), entry.timestamp());
            seen.push(format!("{offset} {time} {key:?} {} {headers:?}", text(&entry)));
            assert_eq!(log.get(offset).unwrap().unwrap().value(), entry.value());
        }
        let times = [-1, 0, 1, 3, 5, 9].map(|hours| log.offset_at(NOW + hours * HOUR).unwrap());
        let verified = log.verify().unwrap();
        seen.push(format!("{times:?} {} {:?}", verified.entries, verified.damage));
        seen.push(format!("{} {:?}", log.next_offset(), log.last_sequence(1).unwrap()));
    };
    let numbered = |sequence: u64| {
        let mut batch = Batch::new();
        for index in 0..40 {
            let (key, value) = ([(sequence * 9 + index) as u8], click(index).repeat(4));
            let record = if index == 7 { Record::tombstone(&key) } else { Record::new(&value) };
            let record = record.key(&key).headers(&[(b"kind", b"click")]);
            batch.push(if sequence == 3 { record.timestamp(NOW + 4 * HOUR) } else { record });
        }
        batch.set_producer(Producer { id: 1, sequence });
        batch
    };
    for sequence in 0..6 {
        disk.set_time(NOW + sequence as i64 * HOUR);
        log.append_batch(&numbered(sequence)).unwrap();
        fill(&log, 10);
    }
    look(&log);
    assert_eq!(log.append_batch(&numbered(4)).unwrap(), span(200..240));
    log.truncate_from(270).unwrap();
    fill(&log, 3);
    look(&log);
    log.trim_before(17).unwrap();
    look(&log);
    disk.set_time(NOW + 8 * HOUR);
    log.compact().unwrap();
    look(&log);
    backup(&log, "/copy", &options).unwrap();
    let (path, segment) = segments(&log).remove(0);
    drop(log);
    disk.shorten(path, segment.bytes / 2);
    let copy = options.clone().read_only(true).open("/copy").unwrap();
    assert_eq!(repair(DIR, Some(&copy), false, &options).unwrap().lost, []);
    look(&options.open(DIR).unwrap());
    look(&options.open("/copy").unwrap());
    seen
}

#[test]
fn cutting_trimming_compacting_seeking_backup_and_repair_give_the_same_with_compression() {
    let expected = story(Compression::None, false);
    let kinds = CODECS.into_iter().flat_map(|codec| [(codec, false), (codec, true)]);
    for (codec, packs) in kinds.chain([(Compression::None, true)]) {
        let seen = story(codec, packs);
        let difference = seen.iter().zip(&expected).find(|(seen, expected)| seen != expected);
        assert_eq!((difference, seen.len()), (None, expected.len()), "{codec}, packs: {packs}");
    }
}

#[test]
fn damage_to_a_compressed_batch_costs_that_batch_and_a_copy_mends_it() {
    let (disk, options) = simulated();
    let options = options.segment_bytes(1 << 20).compression(Compression::Zstd);
    let log = options.open(DIR).unwrap();
    fill_with_clicks(&log, 600, 200);
    backup(&log, "/copy", &options).unwrap();
    let (path, segment) = segments(&log).remove(0);
    disk.flip_bit(path, segment.bytes * 4);
    assert_eq!(first_damage(&log).offsets, span(200..400));
    assert_eq!(log.verify().unwrap().damage[0].offsets, span(200..400));
    assert_holds_clicks(&log, 0..200);
    assert_holds_clicks(&log, 400..600);
    drop(log);
    repair(DIR, Some(&options.open("/copy").unwrap()), false, &options).unwrap();
    assert_holds_clicks(&options.open(DIR).unwrap(), 0..600);
}

#[test]
fn a_replica_takes_compressed_batches_as_they_are_and_catches_up_from_packs() {
    let options = simulated().1.segment_bytes(20_000);
    let leader = replica_of(&options.clone().compression(Compression::Lz4), DIR, 0);
    fill_with_clicks(leader.log(), 1000, 1);
    fill_with_clicks(leader.log(), 3000, 300);
    assert!(!leader.is_packing_due() && !leader.pack_next().unwrap(), "nothing is committed");
    leader.set_high_watermark(Offset(4000)).unwrap();
    let stored = leader.read_encoded(Position::default(), usize::MAX).unwrap();
    while leader.is_packing_due() {
        assert!(leader.pack_next().unwrap());
    }
    assert!(segments(leader.log()).iter().rev().skip(1).all(|(path, _)| is_pack(path)));
    assert_eq!(leader.read_encoded(Position::default(), usize::MAX).unwrap(), stored);

    let follower = replica_of(&options, "/follower", 0);
    while follower.position() != leader.position() {
        follower.submit_encoded(&leader.read_encoded(follower.position(), 5000).unwrap()).unwrap();
    }
    follower.set_high_watermark(follower.sync().unwrap().offset).unwrap();
    assert_holds_clicks(follower.log(), 0..4000);
    assert_eq!(follower.read_encoded(Position::default(), usize::MAX).unwrap(), stored);
}

#[test]
fn a_log_with_plain_batches_gives_other_copies_only_format_1() {
    let options = simulated().1.segment_bytes(1 << 20).compression(Compression::Zstd);
    fill_with_clicks(&options.open(DIR).unwrap(), 400, 200);
    let log = options.plain_batches(true).open(DIR).unwrap();
    fill_with_clicks(&log, 200, 200);
    assert_eq!(kind(log.append_batch(&crate::kafka::sent(1, 0, 0))), ErrorKind::Unsupported);
    log.pack().unwrap();
    let sent = log.read_batches(Offset(0), usize::MAX).unwrap();
    let mut values = Vec::new();
    for batch in log_core::batches(&sent, log.id()).map(Result::unwrap) {
        assert_eq!(batch.header().format(), 1);
        values.extend(batch.entries().map(|entry| entry.unwrap().1.value().unwrap().to_vec()));
    }
    assert_eq!(values, (0..600).map(click).collect::<Vec<_>>());
}
