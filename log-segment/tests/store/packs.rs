use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::fixture::*;

const COUNT: u64 = 8000;

/// A closed log in one pack of several blocks, and a backup of it in `copy`.
fn packed(dir: &Path, copy: &Path) -> (PathBuf, Pack) {
    let log = Log::open(dir).unwrap();
    fill_with_clicks(&log, COUNT, 1);
    backup(&log, copy, &Options::new()).unwrap();
    log.pack().unwrap();
    let path = segments(&log).remove(0).0;
    let file = std::fs::read(&path).unwrap();
    let pack = Pack::open(&path, file.len() as u64, |at| Ok(part(&file, at))).unwrap();
    assert!(pack.blocks().len() > 2);
    (path, pack)
}

fn part(file: &[u8], at: Range<u64>) -> Vec<u8> {
    file[at.start as usize..at.end as usize].to_vec()
}

fn flip(path: &Path, position: u64) {
    let mut file = std::fs::read(path).unwrap();
    file[position as usize] ^= 1;
    std::fs::write(path, file).unwrap();
}

fn two_directories() -> [tempfile::TempDir; 2] {
    [(); 2].map(|()| tempfile::tempdir().unwrap())
}

#[test]
fn entries_that_came_one_at_a_time_shrink_once_they_are_packed() {
    let log = simulated().1.segment_bytes(200_000).open(DIR).unwrap();
    fill_with_clicks(&log, COUNT, 1);
    let before = log.stats().unwrap();
    assert_eq!(before.uncompressed_bytes, before.bytes);
    log.pack().unwrap();
    let after = log.stats().unwrap();
    assert!(after.bytes < before.bytes / 10, "{} of {}", after.bytes, before.bytes);
    assert_eq!(after.uncompressed_bytes, before.bytes + HEADER_BYTES);
    assert_holds_clicks(&log, 0..COUNT);
    for offset in (0..COUNT).step_by(331) {
        assert_eq!(log.get(offset).unwrap().unwrap().value().unwrap(), click(offset));
    }
}

#[test]
fn a_pack_is_opened_with_one_ranged_read_and_gives_any_block_with_one_more() {
    let [dir, copy] = two_directories();
    let file = std::fs::read(packed(dir.path(), copy.path()).0).unwrap();
    let mut reads = 0;
    let read = |at| {
        reads += 1;
        Ok(part(&file, at))
    };
    let pack = Pack::open("object", file.len() as u64, read).unwrap();
    assert_eq!((reads, pack.offsets()), (1, span(0..COUNT)));
    let block = pack.block_at(Offset(5000)).unwrap();
    let batches = pack.batches(block, part(&file, block.stored.clone())).unwrap();
    let entry = Entries::new(pack.id(), batches, span(5000..5001)).next().unwrap().unwrap();
    assert_eq!(entry.value().unwrap(), click(5000));
    let error = pack.batches(block, part(&file, pack.blocks()[0].stored.clone())).unwrap_err();
    assert_eq!(error.damage().unwrap().offsets, block.offsets);
}

#[test]
fn a_damaged_block_costs_only_its_offsets_and_is_mended_or_given_up() {
    for has_copy in [true, false] {
        let [dir, copy] = two_directories();
        let (path, pack) = packed(dir.path(), copy.path());
        let block = &pack.blocks()[1];
        flip(&path, block.stored.end - 1);
        let (start, end) = (block.offsets.start.0, block.offsets.end.0);
        let log = Log::open(&dir).unwrap();
        let damage = first_damage(&log);
        assert_eq!((&damage.file, &damage.offsets), (&path, &block.offsets));
        assert_eq!(log.verify().unwrap().damage, [damage]);
        assert_holds_clicks(&log, 0..start);
        assert_holds_clicks(&log, end..COUNT);
        drop(log);

        let copy = Log::open(&copy).unwrap();
        let source = has_copy.then_some(&copy as &dyn Source);
        let lost = repair(&dir, source, !has_copy, &Options::new()).unwrap().lost;
        assert_eq!(lost, Vec::from_iter((!has_copy).then_some(span(start..end))));
        let log = Log::open(&dir).unwrap();
        assert_holds_clicks(&log, if has_copy { 0 } else { end }..COUNT);
        assert_eq!(log.verify().unwrap().damage, []);
        assert!(is_pack(&segments(&log)[0].0));
    }
}

#[test]
fn a_pack_whose_index_or_manifest_is_lost_keeps_every_entry() {
    let [dir, copy] = two_directories();
    let (path, pack) = packed(dir.path(), copy.path());
    flip(&path, pack.blocks().last().unwrap().stored.end + 50);
    let log = Log::open(&dir).unwrap();
    assert_holds_clicks(&log, 0..COUNT);
    assert_eq!(log.verify().unwrap().damage[0].offsets, span(0..0));
    drop(log);
    assert_eq!(repair(&dir, None, false, &Options::new()).unwrap().lost, []);

    std::fs::remove_file(dir.path().join("manifest")).unwrap();
    repair(&dir, None, true, &Options::new()).unwrap();
    let log = Log::open(&dir).unwrap();
    fill_with_clicks(&log, 1, 1);
    assert_holds_clicks(&log, 0..COUNT + 1);
    assert_eq!((log.verify().unwrap().damage, format_of(&log)), (vec![], 2));
}

#[test]
fn a_damaged_segment_is_reported_and_never_packed_and_the_others_are() {
    let (disk, options) = simulated();
    let log = filled(&options, DIR, 27);
    let damaged = flip_in_batch(&disk, &log, 12, 80);
    assert_eq!(log.pack().unwrap_err().damage().unwrap().offsets, span(12..13));
    let unpacked = segments(&log).into_iter().map(|(path, _)| path).find(|path| !is_pack(path));
    assert_eq!(unpacked, Some(damaged));
    assert!(is_pack(&segments(&log)[2].0));
    assert_eq!(first_damage(&log).offsets, span(12..13));
    assert_holds(&log, 13..27);
}

#[test]
fn retention_by_size_counts_the_bytes_on_disk() {
    let log = simulated().1.segment_bytes(50_000).open(DIR).unwrap();
    fill_with_clicks(&log, COUNT, 1);
    log.pack().unwrap();
    let bytes = log.stats().unwrap().bytes;
    log.retain(&Retention::new().max_bytes(bytes)).unwrap();
    assert_eq!(log.first_offset(), Offset(0));
    log.retain(&Retention::new().max_bytes(bytes / 2)).unwrap();
    let first = log.first_offset().0;
    assert!((COUNT / 3..COUNT * 2 / 3).contains(&first), "{first}");
    assert_holds_clicks(&log, first..COUNT);
}

#[test]
fn readers_go_on_while_the_background_swaps_segments_for_packs() {
    let (dir, options) = real();
    let options = options.segment_bytes(20_000);
    let log = options.clone().compression(Compression::Lz4).open(&dir).unwrap();
    let elsewhere = options.read_only(true).open(&dir).unwrap();
    let mut readers = [&log, &elsewhere].map(|log| log.read(..).unwrap());
    for round in 0..10 {
        fill_with_clicks(&log, 400, 1);
        for (offset, index) in (round * 300..).take(300).flat_map(|it| [(it, 0), (it, 1)]) {
            let entry = readers[index].next().unwrap().unwrap();
            assert_eq!((entry.offset().0, entry.value().unwrap()), (offset, &click(offset)[..]));
        }
        eventually(|| segments(&log).iter().rev().skip(1).all(|(path, _)| is_pack(path)));
    }
    assert_holds_clicks(&elsewhere, 0..4000);
}
