//! With a store that fails.

use log_bucket::{Archive, Bucket, Publisher};
use log_segment::bucket::Owner;
use log_segment::{ErrorKind, Log, Offset, Result};

use crate::faulty::{Fault, Faulty};
use crate::fixture::{Fixture, SMALL_PACKS, append, assert_fails, publish_all, read_all};

/// Claims, publishes, replaces an open pack, trims and collects. `promised` is kept at the end of
/// what the publisher has called published.
fn live(bucket: &Bucket, log: &Log, promised: &mut u64) -> Result<()> {
    let mut publisher = Publisher::claim(bucket, log, Owner::default())?;
    for pack_bytes in [SMALL_PACKS, SMALL_PACKS, 1 << 20] {
        append(log, 2, 100);
        publisher = publisher.pack_bytes(pack_bytes);
        publish_all(&mut publisher, log)?;
        *promised = publisher.offsets().end.0;
    }
    publisher.trim_before(log, Offset(2))?;
    publisher.collect().map(drop)
}

#[test]
fn o1_after_a_crash_at_any_call_nothing_is_lost_and_only_orphans_are_collected() {
    for fault in [Fault::Refused, Fault::Unanswered, Fault::Late] {
        for crash_at in 0.. {
            let it = Fixture::new();
            let ((faulty, bucket), mut calls, mut promised) = (Faulty::over(&it.bucket()), 0.., 0);
            faulty.set(move |_| (calls.next() >= Some(crash_at)).then_some(fault));
            if live(&bucket, &it.log, &mut promised).is_ok() {
                assert!(crash_at > 20);
                break;
            }
            if promised > 0 {
                let published = it.published();
                assert!(published.start <= 2 && published.end >= promised, "{fault:?} {crash_at}");
            }

            let mut successor = it.claim(&it.log).unwrap().pack_bytes(1 << 20);
            successor.collect().unwrap();
            while faulty.land(|_| 0) {}
            publish_all(&mut successor, &it.log).unwrap();
            assert_eq!(it.published().end, it.log.high_watermark().0, "{fault:?} {crash_at}");
            successor.collect().unwrap();
            // Each pack that is left is needed.
            for pack in it.packs() {
                let aside = pack.with_extension("aside");
                std::fs::rename(&pack, &aside).unwrap();
                assert_fails(read_all(&it.bucket()), ErrorKind::Damaged, "missing");
                std::fs::rename(aside, pack).unwrap();
            }
        }
    }
}

#[test]
fn o2_late_calls_and_deposed_publishers_leave_the_catalog_whole() {
    let (mut refusals, mut landings) = (0, 0);
    for seed in 0..40 {
        let (it, mut random) = (Fixture::new(), fastrand::Rng::with_seed(seed));
        let ((faulty, bucket), mut plan) = (Faulty::over(&it.bucket()), random.fork());
        let mut publishers = vec![Publisher::claim(&bucket, &it.log, Owner::default()).unwrap()];
        let faults = [Fault::Refused, Fault::Unanswered, Fault::Late, Fault::Late, Fault::Repeated];
        faulty.set(move |_| faults.get(plan.usize(..24)).copied());
        let (mut trimmed, mut known) = (0, 0..0);
        for step in 0..80 {
            // Mostly the newest acts.
            let which = if random.u8(..4) == 0 { random.usize(..publishers.len()) } else { 0 };
            let publisher = &mut publishers[which];
            let result = match random.u8(..12) {
                0 => Publisher::claim(&bucket, &it.log, Owner::default()).map(|new| {
                    publishers.insert(0, new.pack_bytes([SMALL_PACKS, 8 << 10][random.usize(..2)]))
                }),
                1 => {
                    trimmed = it.log.high_watermark().0.min(trimmed + random.u64(..6));
                    publisher.trim_before(&it.log, Offset(trimmed))
                }
                2..=4 => publisher.collect().map(drop),
                5..=6 => {
                    landings += u32::from(faulty.land(|count| random.usize(..count)));
                    Ok(())
                }
                _ => {
                    append(&it.log, random.u64(1..4), 100);
                    publisher.publish(&it.log).map(drop)
                }
            };
            match result.map_err(|error| (error.kind(), error)) {
                Ok(()) | Err((ErrorKind::Unavailable, _)) => {}
                Err((ErrorKind::Conflict, _)) => refusals += 1,
                Err((_, error)) => panic!("seed {seed}, step {step}: {error}"),
            }
            let now = read_all(&it.bucket());
            let now = now.unwrap_or_else(|error| panic!("seed {seed}, step {step}: {error}"));
            let promised = publishers.iter().map(|it| it.offsets().end.0).fold(known.end, u64::max);
            assert!(
                (known.start..=trimmed).contains(&now.start) && now.end >= promised,
                "seed {seed}"
            );
            known = now;
        }
        publish_all(&mut it.claim(&it.log).unwrap(), &it.log).unwrap();
        while faulty.land(|_| 0) {}
        assert_eq!(it.published().end, it.log.high_watermark().0, "seed {seed}");
    }
    assert!(refusals > 50 && landings > 50, "{refusals} refusals, {landings} landings");
}

#[test]
fn a_store_that_ignores_conditions_or_loses_bytes_is_found_out() {
    let it = Fixture::new();
    let (faulty, bucket) = Faulty::over(&it.bucket());
    let claim = || Publisher::claim(&bucket, &it.log, Owner::default());
    faulty.set(|_| Some(Fault::Unconditional));
    assert_fails(claim(), ErrorKind::Unsupported, "If-Match");
    assert_fails(Archive::open(&bucket), ErrorKind::NotALog, "");

    faulty.set(|key| key.ends_with(".pack").then_some(Fault::Halved));
    append(&it.log, 2, 100);
    assert_fails(claim().unwrap().publish(&it.log), ErrorKind::Io, "does not read back");
    assert_eq!(it.published(), 0..0);
}

#[test]
fn an_idle_publisher_makes_no_request_and_a_reader_one_for_each_small_pack() {
    let (it, _publisher) = Fixture::with_packs(10);
    let (faulty, bucket) = Faulty::over(&it.bucket());
    let mut publisher = Publisher::claim(&bucket, &it.log, Owner::default()).unwrap();
    let calls = faulty.calls();
    assert!(!publisher.publish(&it.log).unwrap());
    assert_eq!(faulty.calls(), calls);
    assert_eq!(read_all(&bucket).unwrap(), 0..20);
    assert_eq!(faulty.calls(), calls + 1 + 10);
}

#[test]
fn a_reader_tells_an_outage_from_damage_and_goes_on_after_it() {
    let (it, _publisher) = Fixture::with_packs(1);
    let (faulty, bucket) = Faulty::over(&it.bucket());
    let archive = Archive::open(&bucket).unwrap();
    faulty.set(|_| Some(Fault::Refused));
    assert_fails(archive.entries(Offset(0)), ErrorKind::Unavailable, "planted");
    faulty.set(|_| None);
    assert_eq!(archive.entries(Offset(0)).unwrap().count(), 2);
}

#[test]
fn a_write_that_is_refused_with_nothing_changed_is_no_takeover() {
    let (it, _publisher) = Fixture::with_packs(1);
    let (faulty, bucket) = Faulty::over(&it.bucket());
    let claim = || Publisher::claim(&bucket, &it.log, Owner::default());
    let mut publisher = claim().unwrap();
    append(&it.log, 2, 100);
    for name in ["pack", "catalog", "catalog"] {
        faulty.set(move |key| key.ends_with(name).then_some(Fault::Contended));
        assert_fails(publisher.publish(&it.log), ErrorKind::Unavailable, "has not changed");
    }
    assert_fails(claim(), ErrorKind::Unavailable, "has not changed");
    faulty.set(|_| None);
    publish_all(&mut publisher, &it.log).unwrap();
    assert_eq!(it.published(), 0..4);
}

#[test]
fn damage_is_reported_while_a_publisher_keeps_changing_the_catalog() {
    let (it, mut publisher) = Fixture::with_packs(2);
    std::fs::remove_file(&it.packs()[0]).unwrap();
    let ((faulty, bucket), log) = (Faulty::over(&it.bucket()), it.log.clone());
    let archive = Archive::open(&bucket).unwrap();
    faulty.set(move |_| {
        append(&log, 1, 100);
        assert!(publisher.publish(&log).unwrap() && log.next_offset() < Offset(20));
        None
    });
    assert_fails(archive.entries(Offset(0)), ErrorKind::Damaged, "missing");
}
