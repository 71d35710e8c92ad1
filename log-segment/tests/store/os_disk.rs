//! What the store needs of the real disk, on either side of the platform's seam.

use std::fs;
use std::os::unix::fs::MetadataExt;

use log_segment::disk::{Access, Disk, OsDisk};

#[test]
fn allocating_takes_room_and_changes_no_stored_byte() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("file");
    let file = OsDisk.open(&path, Access::Create).unwrap();
    file.write_at(0, &[7; 5000]).unwrap();
    file.allocate(100..1_000_001).unwrap();
    file.allocate(0..10).unwrap();
    file.sync().unwrap();
    assert!(fs::read(&path).unwrap() == [vec![7; 5000], vec![0; 995_001]].concat());
    assert!(path.metadata().unwrap().blocks() * 512 > 1_000_000);
}

#[test]
fn evicting_loses_nothing_that_has_yet_to_be_written() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("file");
    OsDisk.open(&path, Access::Create).unwrap().write_at(0, &[7; 200_000]).unwrap();
    let reader = OsDisk.open(&path, Access::Read).unwrap();
    [0, 1, 70_001, 200_000, 1 << 40].into_iter().for_each(|position| reader.evict(position));
    assert!(fs::read(&path).unwrap() == [7; 200_000]);
}

#[test]
fn a_map_follows_a_file_that_grows_by_less_than_a_page() {
    let dir = tempfile::tempdir().unwrap();
    let file = OsDisk.open(&dir.path().join("file"), Access::Create).unwrap();
    for step in 0..100 {
        file.write_at(step * 1000, &[step as u8; 1000]).unwrap();
        assert!(file.map((step + 1) * 1000).unwrap().ends_with(&[step as u8; 1000]));
        assert_eq!(file.map((step + 1) * 1000 + 1), None);
    }
}
