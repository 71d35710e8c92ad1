//! `tests/frozen/v1` is a bucket that every later release must read. Never write it again.

use log_bucket::{Archive, Bucket};
use log_segment::{ErrorKind, Offset, Source};

use crate::fixture::{Fixture, assert_fails, read_all};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/frozen/v1");

#[test]
fn the_first_format_is_read() {
    let bucket = Bucket::open(url::Url::from_file_path(SAMPLE).unwrap().as_str()).unwrap();
    assert_eq!(read_all(&bucket).unwrap(), 1..9);
    let archive = Archive::open(&bucket).unwrap();
    let summary = archive.describe().unwrap();
    assert_eq!(summary.cursors(), [("billing".to_owned(), Offset(3))]);
    assert_eq!(summary.epochs().last().unwrap().offset, Offset(6));
    assert_eq!(archive.offset_at(65).unwrap(), Offset(7));
}

#[test]
fn a_later_format_is_refused_by_its_number() {
    let (it, _publisher) = Fixture::with_packs(1);
    let mut bytes = std::fs::read(it.catalog()).unwrap();
    bytes.truncate(bytes.len() - 4);
    bytes[8] = 2;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    std::fs::write(it.catalog(), bytes).unwrap();
    assert_fails(it.claim(&it.log), ErrorKind::Unsupported, "format 2");
}
