//! Cursors whose names differ only in case, on a file system that ignores it, as a Mac's does.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use log_segment::disk::{Access, Disk, DiskFile, Lock};

use crate::fixture::*;

/// A disk that keeps the case of a file's name, and finds the file by any case.
#[derive(Debug)]
struct IgnoresCase(SimDisk);

impl IgnoresCase {
    fn find(&self, path: &Path) -> PathBuf {
        let names = self.0.list(path.parent().unwrap()).unwrap_or_default();
        let found = names.iter().find(|name| path.file_name().unwrap().eq_ignore_ascii_case(name));
        found.map_or(path.to_owned(), |name| path.with_file_name(name))
    }
}

impl Disk for IgnoresCase {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        self.0.open(&self.find(path), access)
    }
    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.0.list(dir)
    }
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.create_dir(dir)
    }
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.0.rename(&self.find(from), &self.find(to))
    }
    fn remove(&self, path: &Path) -> io::Result<()> {
        self.0.remove(&self.find(path))
    }
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.sync_dir(dir)
    }
    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>> {
        self.0.try_lock(path)
    }
    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        self.0.is_locked(path)
    }
    fn free_bytes(&self, dir: &Path) -> io::Result<u64> {
        self.0.free_bytes(dir)
    }
    fn now(&self) -> i64 {
        self.0.now()
    }
    fn random(&self) -> u64 {
        self.0.random()
    }
}

fn ignoring_case(disk: &SimDisk) -> Options {
    on(disk).disk(Arc::new(IgnoresCase(disk.clone())))
}

fn commit(log: &Log, cursors: &[(&str, u64)]) {
    cursors.iter().for_each(|&(name, offset)| log.cursor(name).unwrap().commit(offset).unwrap());
}

#[track_caller]
fn assert_cursors(log: &Log, expected: &[(&str, u64)]) {
    let expected: Vec<_> = expected.iter().map(|&(name, at)| (name.into(), Offset(at))).collect();
    assert_eq!(log.cursors().unwrap(), expected);
    for name in ["MAILER", "Mailer", "mailer"] {
        let offset = expected.iter().find(|(known, _)| known == name).map(|&(_, offset)| offset);
        assert_eq!(log.cursor(name).unwrap().offset().unwrap(), offset, "{name}");
    }
}

fn cursor_files(disk: &SimDisk) -> Vec<String> {
    let mut files = disk.list(&Path::new(DIR).join("cursors")).unwrap();
    files.sort();
    files
}

#[test]
fn names_that_differ_in_case_are_different_cursors() {
    let disk = simulated().0;
    let log = filled(&ignoring_case(&disk), DIR, 9);
    commit(&log, &[("Mailer", 1)]);
    log.cursor("mailer").unwrap().delete().unwrap();
    assert_cursors(&log, &[("Mailer", 1)]);

    commit(&log, &[("mailer", 2), ("MAILER", 3), ("mailer", 4)]);
    assert_cursors(&log, &[("MAILER", 3), ("Mailer", 1), ("mailer", 4)]);
    log.cursor("Mailer").unwrap().delete().unwrap();
    assert_cursors(&log, &[("MAILER", 3), ("mailer", 4)]);
    commit(&log, &[("mailer", 5), ("Mailer", 6)]);
    log.cursor("MAILER").unwrap().delete().unwrap();

    // The same files serve where case counts, as after a copy to another machine.
    disk.power_cut();
    assert_cursors(&on(&disk).open(DIR).unwrap(), &[("Mailer", 6), ("mailer", 5)]);
}

#[test]
fn files_keep_their_plain_names_unless_two_would_be_one() {
    let (disk, options) = simulated();
    commit(&filled(&options, DIR, 9), &[("Mailer", 1), ("mailer", 2)]);
    assert_eq!(cursor_files(&disk), ["Mailer.cursor", "mailer.cursor"]);

    let disk = simulated().0;
    commit(&filled(&ignoring_case(&disk), DIR, 9), &[("Ab", 1), ("Ab", 2), ("ab", 3), ("C", 4)]);
    assert_eq!(cursor_files(&disk), ["%61%62.cursor", "Ab.cursor", "C.cursor"]);
}

#[test]
fn the_longest_names_stay_apart_on_the_real_disk() {
    let (dir, options) = real();
    let (log, upper, lower) = (filled(&options, &dir, 3), "A".repeat(80), "a".repeat(80));
    commit(&log, &[(&upper, 1), (&lower, 2)]);
    assert_cursors(&log, &[(&upper, 1), (&lower, 2)]);
}
