//! With a store that works.

use std::fs;
use std::ops::Range;
use std::process::Command;

use log_bucket::{Archive, Publisher};
use log_core::Epoch;
use log_segment::bucket::{Claim, Order, Owner};
use log_segment::{ErrorKind, Export, Offset, Pack, Source};
use tidelog_testkit::{flip_byte, segment_files};

use crate::fixture::{
    Fixture, append, assert_fails, offsets, options, publish_all, read_all, value,
};

#[test]
fn entries_are_found_by_offset_and_by_time_also_after_a_trim_inside_a_batch() {
    let (it, mut publisher) = Fixture::with_packs(5);
    let archive = Archive::open(&it.bucket()).unwrap();
    assert_eq!(
        [-5, 0, 31, 90, 91].map(|time| archive.offset_at(time).unwrap().0),
        [0, 0, 4, 9, 10]
    );
    assert_eq!(archive.entries(Offset(10)).unwrap().count(), 0);

    publisher.trim_before(&it.log, Offset(5)).unwrap();
    assert_eq!((it.published(), it.packs().len()), (5..10, 3));
    archive.refresh().unwrap();
    assert_eq!(archive.offset_at(0).unwrap(), Offset(5));
    let gone = archive.entries(Offset(4)).err().unwrap();
    assert_eq!((gone.kind(), gone.first_offset()), (ErrorKind::Gone, Some(Offset(5))));
}

#[test]
fn a_reader_whose_pack_has_been_trimmed_is_told_so_and_not_of_damage() {
    let (it, mut publisher) = Fixture::with_packs(3);
    let archive = Archive::open(&it.bucket()).unwrap();
    publisher.trim_before(&it.log, Offset(4)).unwrap();
    assert_fails(archive.entries(Offset(0)), ErrorKind::Gone, "");
}

#[test]
fn only_committed_entries_are_published() {
    let (it, mut publisher) = Fixture::with_packs(1);
    let _ticket = it.log.submit(b"not synced").unwrap();
    assert!(!publisher.publish(&it.log).unwrap());
    assert_fails(publisher.trim_before(&it.log, Offset(3)), ErrorKind::InvalidInput, "reach");
    assert_eq!(it.published(), 0..2);
}

#[test]
fn o5_a_quiet_log_that_restarts_is_published_whole_and_in_one_pack() {
    let mut it = Fixture::new();
    let mut reader = None;
    for count in 1..=10 {
        append(&it.log, 1, 100);
        it.log.close().unwrap();
        it.log = options().open(it.dir.path().join("log")).unwrap();
        let mut publisher = it.claim(&it.log).unwrap().pack_bytes(1 << 20);
        publish_all(&mut publisher, &it.log).unwrap();
        assert_eq!((it.published(), it.packs().len()), (0..count, 1));
        reader.get_or_insert_with(|| Archive::open(&it.bucket()).unwrap());
    }
    // The pack that it knows of has been replaced.
    assert_eq!(reader.unwrap().entries(Offset(0)).unwrap().count(), 10);
}

#[test]
fn the_bucket_keeps_what_the_log_has_dropped_and_never_skips_what_it_lacks() {
    let (it, mut publisher) = Fixture::with_packs(2);
    it.log.trim_before(4).unwrap();
    append(&it.log, 2, 100);
    publish_all(&mut publisher, &it.log).unwrap();
    assert_eq!(it.published(), 0..6);

    append(&it.log, 4, 100);
    it.log.trim_before(7).unwrap();
    let mut publisher = it.claim(&it.log).unwrap();
    assert_fails(publisher.publish(&it.log), ErrorKind::Conflict, "starts only at 7");
    assert_eq!(it.published(), 0..6);
    publisher.trim_before(&it.log, Offset(7)).unwrap();
    publish_all(&mut publisher, &it.log).unwrap();
    assert_eq!((it.published(), it.packs().len()), (7..10, 1));
}

#[test]
fn a_backup_from_the_bucket_has_the_entries_and_the_cursors() {
    let (it, mut publisher) = Fixture::with_packs(3);
    it.log.cursor("billing").unwrap().commit(3).unwrap();
    publish_all(&mut publisher, &it.log).unwrap();
    let (archive, path) = (Archive::open(&it.bucket()).unwrap(), it.dir.path().join("copy"));
    assert_eq!(log_segment::backup(&archive, &path, &options()).unwrap(), offsets(0..6));
    let copy = options().open(path).unwrap();
    assert_eq!(copy.cursors().unwrap(), [("billing".to_owned(), Offset(3))]);
    assert_eq!(
        copy.read_batches(Offset(0), 1 << 20).unwrap(),
        it.log.read_batches(Offset(0), 1 << 20).unwrap()
    );

    // It goes on where the bucket ends.
    append(&copy, 1, 100);
    publish_all(&mut it.claim(&copy).unwrap(), &copy).unwrap();
    assert_eq!(it.published(), 0..7);
}

#[test]
fn a_damaged_log_is_mended_from_the_bucket() {
    let it = Fixture::new();
    (0..30).for_each(|_| append(&it.log, 1, 100_000));
    publish_all(&mut it.claim(&it.log).unwrap(), &it.log).unwrap();
    it.log.close().unwrap();
    let path = it.dir.path().join("log");
    flip_byte(&segment_files(&path)[0], 250_000).unwrap();
    assert_fails(options().open(&path).unwrap().get(2), ErrorKind::Damaged, "");

    log_segment::repair(&path, Some(&Archive::open(&it.bucket()).unwrap()), false, &options())
        .unwrap();
    let entry = options().open(&path).unwrap().get(2).unwrap().unwrap();
    assert!(entry.value().unwrap() == value(2, 100_000));
}

#[test]
fn o4_a_pack_that_is_missing_short_flipped_or_swapped_is_damage_with_its_key_and_offsets() {
    let (it, _publisher) = Fixture::with_packs(3);
    let path = it.packs().remove(1);
    let (good, other) = (fs::read(&path).unwrap(), fs::read(&it.packs()[0]).unwrap());
    let check = |may_be_unread: bool| match read_all(&it.bucket()) {
        Ok(read) => assert!(may_be_unread && read == (0..6)),
        Err(error) => {
            let damage = error.damage().unwrap_or_else(|| panic!("{error:?}"));
            assert_eq!(
                (damage.file.file_name(), &damage.offsets),
                (path.file_name(), &offsets(2..4))
            );
        }
    };
    for at in 0..good.len() {
        fs::write(&path, &good[..at]).unwrap();
        check(false);
        fs::write(&path, &good).unwrap();
        flip_byte(&path, at as u64).unwrap();
        // A reader that has the index needs neither the header nor the frame before a block.
        check(true);
    }
    fs::write(&path, other).unwrap();
    check(false);
    fs::remove_file(&path).unwrap();
    check(false);

    // A reader does not remember damage that has been put right.
    let archive = Archive::open(&it.bucket()).unwrap();
    fs::write(&path, &good[..10]).unwrap();
    assert_fails(archive.entries(Offset(2)), ErrorKind::Damaged, "");
    fs::write(&path, &good).unwrap();
    assert_eq!(archive.entries(Offset(2)).unwrap().count(), 2);
}

#[test]
fn o4_a_damaged_or_missing_catalog_is_never_replaced() {
    let (it, _publisher) = Fixture::with_packs(2);
    let good = fs::read(it.catalog()).unwrap();
    for at in 0..good.len() {
        flip_byte(&it.catalog(), at as u64).unwrap();
        assert_fails(Archive::open(&it.bucket()), ErrorKind::Damaged, "catalog");
        fs::write(it.catalog(), &good[..at]).unwrap();
        assert_fails(Archive::open(&it.bucket()), ErrorKind::Damaged, "catalog");
        fs::write(it.catalog(), &good).unwrap();
    }
    fs::write(it.catalog(), "").unwrap();
    assert_fails(it.claim(&it.log), ErrorKind::Damaged, "catalog");
    fs::remove_file(it.catalog()).unwrap();
    assert_fails(it.claim(&it.log), ErrorKind::Conflict, "no catalog");
    assert_eq!((it.catalog().exists(), it.packs().len()), (false, 2));
}

#[test]
fn o6_another_log_and_a_lesser_owner_are_refused() {
    let ((it, _publisher), other) = (Fixture::with_packs(1), Fixture::new());
    append(&other.log, 5, 100);
    assert_fails(it.claim(&other.log), ErrorKind::Conflict, "another log");

    let claim = |generation, epoch| {
        Publisher::claim(&it.bucket(), &it.log, Owner::new(generation, Epoch(epoch)))
    };
    claim(1, 5).unwrap();
    assert_fails(claim(1, 4), ErrorKind::Conflict, "another writer");
    assert_fails(claim(0, 9), ErrorKind::Conflict, "another writer");
    claim(2, 1).unwrap();
    assert_eq!(it.published(), 0..2);
}

#[test]
fn o9_new_entries_at_published_offsets_never_pass_for_the_published_ones() {
    let (it, mut publisher) = Fixture::with_packs(2);
    let backup = it.copy("backup");
    append(&it.log, 2, 100);
    publish_all(&mut publisher, &it.log).unwrap();

    assert_fails(it.claim(&backup), ErrorKind::Conflict, "as a backup or a truncated log does");
    append(&backup, 5, 7);
    assert_fails(it.claim(&backup), ErrorKind::Conflict, "other entries");

    it.log.truncate_from(4).unwrap();
    assert_fails(publisher.publish(&it.log), ErrorKind::Conflict, "truncated");
    append(&it.log, 5, 100);
    assert_fails(publisher.publish(&it.log), ErrorKind::Conflict, "other entries");
    assert_fails(it.claim(&it.log), ErrorKind::Conflict, "other entries");
    assert_eq!(it.published(), 0..6);
}

#[test]
fn o9_a_copy_of_the_files_that_went_on_differently_within_the_epoch_is_refused() {
    let (it, mut publisher) = Fixture::with_packs(2);
    let (original, path) = (it.dir.path().join("log"), it.dir.path().join("snapshot"));
    assert!(Command::new("cp").arg("-R").arg(original).arg(&path).status().unwrap().success());
    append(&it.log, 2, 100);
    publish_all(&mut publisher, &it.log).unwrap();

    let snapshot = options().open(path).unwrap();
    append(&snapshot, 5, 7);
    assert_fails(it.claim(&snapshot), ErrorKind::Conflict, "other entries");
}

#[test]
fn a_log_that_is_truncated_above_what_is_published_goes_on() {
    let (it, mut publisher) = Fixture::with_packs(2);
    for keep in [4, 7] {
        append(&it.log, 4, 100);
        it.log.truncate_from(keep).unwrap();
        append(&it.log, 2, 100);
        publish_all(&mut publisher, &it.log).unwrap();
        assert_eq!(it.published(), 0..keep + 2);
    }
    let epochs = |source: &dyn Source| source.describe().unwrap().epochs().to_vec();
    assert_eq!(epochs(&Archive::open(&it.bucket()).unwrap()), epochs(&it.log));
}

#[test]
fn a_log_that_was_truncated_below_the_bucket_goes_on_once_that_is_trimmed() {
    let (it, mut publisher) = Fixture::with_packs(2);
    for (keep, end) in [(4, 6), (2, 8)] {
        append(&it.log, 1, 100);
        it.log.truncate_from(keep).unwrap();
        append(&it.log, end - keep, 100);
        assert_eq!(publisher.publish(&it.log).is_ok(), keep == 4);
    }
    publisher.trim_before(&it.log, Offset(6)).unwrap();
    publish_all(&mut publisher, &it.log).unwrap();
    let (archive, path) = (Archive::open(&it.bucket()).unwrap(), it.dir.path().join("copy"));
    assert_eq!(log_segment::backup(&archive, path, &options()).unwrap(), offsets(6..8));
}

#[test]
fn an_export_never_mixes_entries_from_before_and_after_a_truncation() {
    let it = Fixture::new();
    let (start, value) = (it.log.describe().unwrap().start().clone(), value(0, 12 << 20));
    let refill = |bytes| {
        it.log.truncate_from(0).unwrap();
        (0..2).for_each(|_| drop(it.log.submit(&value[..bytes]).unwrap()));
        it.log.sync().unwrap();
    };
    for _ in 0..4 {
        refill(value.len());
        let export = std::thread::scope(|scope| {
            scope.spawn(|| refill(1));
            it.log.export(Offset(0), &start, 1 << 30)
        });
        if let Ok(Some(Export { bytes, .. })) = export {
            let read = |at: Range<u64>| Ok(bytes[at.start as usize..at.end as usize].to_vec());
            let pack = Pack::open("export", bytes.len() as u64, read).unwrap();
            assert!(pack.blocks().windows(2).all(|pair| pair[0].epoch == pair[1].epoch));
        }
    }
}

#[test]
fn the_last_pack_stays_when_the_log_has_lost_one_of_its_entries() {
    for is_salvaged in [false, true] {
        let mut it = Fixture::new();
        (0..30).for_each(|_| append(&it.log, 1, 100_000));
        publish_all(&mut it.claim(&it.log).unwrap().pack_bytes(1 << 30), &it.log).unwrap();
        it.log.close().unwrap();
        let path = it.dir.path().join("log");
        flip_byte(&segment_files(&path)[0], 250_000).unwrap();
        if is_salvaged {
            log_segment::repair(&path, None, true, &options()).unwrap();
        }
        it.log = options().open(path).unwrap();
        append(&it.log, 1, 100);
        publish_all(&mut it.claim(&it.log).unwrap().pack_bytes(1 << 30), &it.log).unwrap();
        assert_eq!((it.published(), it.packs().len()), (0..31, 2));
    }
}

#[test]
fn a_replica_publishes_whole_batches_below_its_mark_and_may_claim_while_that_lags() {
    let it = Fixture::new();
    (0..3).for_each(|_| append(&it.log, 4, 100));
    let replica = |name: &str| {
        let replica = options().open_replica(it.dir.path().join(name), it.log.id()).unwrap();
        replica.submit_encoded(&it.log.read_batches(Offset(0), 1 << 20).unwrap()).unwrap();
        replica.sync().unwrap();
        replica
    };
    let (old, new) = (replica("old"), replica("new"));
    let mut deposed = it.claim(old.log()).unwrap();
    for (mark, published) in [(3, 0), (7, 4), (8, 8)] {
        old.set_high_watermark(Offset(mark)).unwrap();
        publish_all(&mut deposed, old.log()).unwrap();
        assert_eq!(it.published(), 0..published);
    }
    let mut successor = it.claim(new.log()).unwrap();
    assert!(!successor.publish(new.log()).unwrap());
    new.set_high_watermark(Offset(12)).unwrap();
    publish_all(&mut successor, new.log()).unwrap();
    assert_eq!(it.published(), 0..12);
}

#[test]
fn a_publisher_from_before_the_prefix_was_emptied_collects_nothing() {
    let (it, mut old) = Fixture::with_packs(1);
    it.packs().into_iter().chain([it.catalog()]).for_each(|file| fs::remove_file(file).unwrap());
    let mut new = it.claim(&it.log).unwrap();
    for _ in 0..2 {
        append(&it.log, 2, 100);
        publish_all(&mut new, &it.log).unwrap();
    }
    assert_fails(old.collect(), ErrorKind::Conflict, "another writer");
    assert_eq!(it.published(), 0..6);
}

#[test]
fn all_packs_are_replaced_if_another_copy_may_have_dropped_a_tombstone_that_they_lack() {
    let (it, mut publisher) = Fixture::with_packs(3);
    for is_past_the_end in [false, true] {
        let (old, end) = (it.packs(), publisher.offsets().end);
        append(&it.log, 4, 100_000);
        let purged = end + u64::from(is_past_the_end);
        let order = Order { cursors: &[], pack_bytes: 1 << 30, merge_since: i64::MIN, purged };
        Claim::publish(&mut publisher, &it.log, &order).unwrap();
        assert!(old.iter().all(|pack| pack.exists() != is_past_the_end));
        assert_eq!(it.published(), 0..end.0 + 4);
    }
}
