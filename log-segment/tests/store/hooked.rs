//! A simulated disk that asks a hook before each call, so that a test can hold it up or fail it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::{fmt, io};

use log_segment::disk::{Access, Disk, DiskFile, Lock};

use crate::fixture::*;

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Read(Range<u64>),
    Write(Range<u64>),
    Sync,
    Allocate,
    /// Zeros are written up to here.
    Prepare(u64),
    Inspect,
    Other,
}

type Hook = dyn Fn(&Call, &Path) -> io::Result<()> + Send + Sync;

#[derive(Clone)]
struct Hooked(SimDisk, Arc<Hook>);

impl fmt::Debug for Hooked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hooked")
    }
}

/// As [`on`], with `hook` before each call.
pub fn hooked(
    disk: &SimDisk,
    hook: impl Fn(&Call, &Path) -> io::Result<()> + Send + Sync + 'static,
) -> Options {
    on(disk).disk(Arc::new(Hooked(disk.clone(), Arc::new(hook))))
}

impl Hooked {
    fn ask(&self, call: Call, path: &Path) -> io::Result<&SimDisk> {
        self.1(&call, path).map(|()| &self.0)
    }
}

impl Disk for Hooked {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        let file = self.ask(Call::Other, path)?.open(path, access)?;
        Ok(Arc::new(HookedFile { disk: self.clone(), path: path.to_owned(), file }))
    }
    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.ask(Call::Other, dir)?.list(dir)
    }
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.ask(Call::Other, dir)?.create_dir(dir)
    }
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.ask(Call::Other, from)?.rename(from, to)
    }
    fn remove(&self, path: &Path) -> io::Result<()> {
        self.ask(Call::Other, path)?.remove(path)
    }
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.ask(Call::Sync, dir)?.sync_dir(dir)
    }
    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>> {
        self.ask(Call::Other, path)?.try_lock(path)
    }
    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        self.ask(Call::Other, path)?.is_locked(path)
    }
    fn free_bytes(&self, dir: &Path) -> io::Result<u64> {
        self.ask(Call::Other, dir)?.free_bytes(dir)
    }
    fn now(&self) -> i64 {
        self.0.now()
    }
    fn random(&self) -> u64 {
        self.0.random()
    }
}

#[derive(Debug)]
struct HookedFile {
    disk: Hooked,
    path: PathBuf,
    file: Arc<dyn DiskFile>,
}

impl HookedFile {
    fn ask(&self, call: Call) -> io::Result<&dyn DiskFile> {
        self.disk.ask(call, &self.path).map(|_| &*self.file)
    }
}

impl DiskFile for HookedFile {
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.ask(Call::Read(position..position + buffer.len() as u64))?.read_at(position, buffer)
    }
    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.ask(Call::Write(position..position + bytes.len() as u64))?.write_at(position, bytes)
    }
    fn sync(&self) -> io::Result<()> {
        self.ask(Call::Sync)?.sync()
    }
    fn size(&self) -> io::Result<u64> {
        self.ask(Call::Other)?.size()
    }
    fn truncate(&self, size: u64) -> io::Result<()> {
        self.ask(Call::Other)?.truncate(size)
    }
    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        self.ask(Call::Allocate)?.allocate(range)
    }
    fn prepare(&self, range: Range<u64>) {
        let _ = self.ask(Call::Prepare(range.end));
    }
    fn is_at(&self, path: &Path, min_size: u64) -> io::Result<bool> {
        self.ask(Call::Inspect)?.is_at(path, min_size)
    }
}

/// While it is shut, each call waits at it to be let through.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<GateState>, Condvar)>);

#[derive(Default)]
struct GateState {
    is_shut: bool,
    waiting: Option<Call>,
}

impl Gate {
    pub fn pass(&self, call: &Call) -> io::Result<()> {
        let mut state = self.0.0.lock().unwrap();
        if state.is_shut {
            assert_eq!(state.waiting.replace(call.clone()), None, "two calls are at the gate");
            self.0.1.notify_all();
            drop(self.0.1.wait_while(state, |state| state.waiting.is_some()));
        }
        Ok(())
    }

    fn set(&self, is_shut: bool) {
        *self.0.0.lock().unwrap_or_else(|it| it.into_inner()) =
            GateState { is_shut, waiting: None };
        self.0.1.notify_all();
    }

    /// Runs `work` on another thread, and `meanwhile` during each of its calls. That runs on a third
    /// thread, so that the test fails, and does not hang, if it blocks.
    pub fn during_each_call(&self, work: impl FnOnce() + Send, meanwhile: impl Fn(&Call) + Sync) {
        struct Opening<'a>(&'a Gate);
        impl Drop for Opening<'_> {
            fn drop(&mut self) {
                self.0.set(false);
            }
        }
        self.set(true);
        std::thread::scope(|scope| {
            let _opening = Opening(self);
            scope.spawn(|| {
                let _opening = Opening(self);
                work();
            });
            loop {
                let is_idle = |state: &mut GateState| state.is_shut && state.waiting.is_none();
                let state = self.0.1.wait_while(self.0.0.lock().unwrap(), is_idle).unwrap();
                let Some(call) = state.waiting.clone() else { break };
                drop(state);
                let ((done, is_done), meanwhile) = (std::sync::mpsc::channel(), &meanwhile);
                scope.spawn(move || {
                    meanwhile(&call);
                    done.send(())
                });
                is_done.recv_timeout(PATIENCE).expect("it failed, or waited for the disk");
                self.set(true);
            }
        });
    }
}

/// Options for a disk on which these bytes of one file can never be read.
pub fn with_bad_range(disk: &SimDisk, file: PathBuf, bad: Range<u64>) -> Options {
    hooked(disk, move |call, path| match call {
        Call::Read(range) if path == file && range.start < bad.end && bad.start < range.end => {
            Err(io::Error::from_raw_os_error(libc::EIO))
        }
        _ => Ok(()),
    })
}
