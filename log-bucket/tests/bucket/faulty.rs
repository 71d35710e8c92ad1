//! A store that fails on purpose, in front of a real one.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use log_bucket::{Bucket, Objects, Version};
use log_segment::{Bytes, Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The call does nothing.
    Refused,
    /// The call takes effect, and its answer is lost.
    Unanswered,
    /// The call times out, and takes effect at [`Faulty::land`].
    Late,
    /// A write takes effect, is repeated, and then fails its own condition.
    Repeated,
    /// A write fails its condition, though that holds.
    Contended,
    /// A write succeeds whatever its condition.
    Unconditional,
    /// A write succeeds with only half its bytes.
    Halved,
}

type Plan = Box<dyn FnMut(&str) -> Option<Fault> + Send>;
type Effect = Box<dyn FnOnce() + Send>;

pub struct Faulty {
    real: Arc<dyn Objects>,
    plan: Mutex<Plan>,
    late: Mutex<Vec<Effect>>,
    calls: AtomicUsize,
    written: AtomicUsize,
}

impl std::fmt::Debug for Faulty {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.real.fmt(f)
    }
}

impl Faulty {
    /// `real` must be the root of its store.
    pub fn over(real: &Bucket) -> (Arc<Self>, Bucket) {
        let plan: Plan = Box::new(|_| None);
        let (late, calls, written) = Default::default();
        let it = Self { real: real.objects().clone(), plan: plan.into(), late, calls, written };
        let it = Arc::new(it);
        (it.clone(), Bucket::over(it, "faulty"))
    }

    /// `plan` is asked at every call, with its key.
    pub fn set(&self, plan: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        *self.plan.lock().unwrap() = Box::new(plan);
    }

    /// Lets one of the calls that have timed out take effect. `pick` gets their number.
    pub fn land(&self, pick: impl FnOnce(usize) -> usize) -> bool {
        let mut late = self.late.lock().unwrap();
        let count = late.len();
        (count > 0).then(|| late.remove(pick(count))()).is_some()
    }

    /// How many calls have begun.
    pub fn calls(&self) -> usize {
        self.calls.load(Ordering::SeqCst)
    }

    /// How many bytes it has been sent.
    pub fn written(&self) -> usize {
        self.written.load(Ordering::SeqCst)
    }

    fn fault(&self, key: &str) -> Option<Fault> {
        self.calls.fetch_add(1, Ordering::SeqCst);
        self.plan.lock().unwrap()(key)
    }

    fn call<T>(
        &self,
        fault: Option<Fault>,
        key: &str,
        work: impl FnOnce(&dyn Objects, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (real, key) = (self.real.clone(), key.to_owned());
        match fault {
            Some(Fault::Refused) => {}
            Some(Fault::Unanswered) => drop(work(&*real, &key)),
            Some(Fault::Late) => {
                self.late.lock().unwrap().push(Box::new(move || drop(work(&*real, &key))))
            }
            _ => return work(&*real, &key),
        }
        Err(Error::new(ErrorKind::Unavailable, "a planted fault"))
    }
}

impl Objects for Faulty {
    fn get(&self, key: &str) -> Result<Option<(Bytes, Version)>> {
        self.call(self.fault(key), key, |real, key| real.get(key))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.call(self.fault(key), key, |real, key| real.get_range(key, range))
    }

    fn put_if(&self, key: &str, bytes: Bytes, old: Option<&Version>) -> Result<Option<Version>> {
        self.written.fetch_add(bytes.len(), Ordering::SeqCst);
        let (fault, old) = (self.fault(key), old.cloned());
        self.call(fault, key, move |real, key| match fault {
            Some(Fault::Repeated) => {
                real.put_if(key, bytes.clone(), old.as_ref())?;
                real.put_if(key, bytes, old.as_ref())
            }
            Some(Fault::Unconditional) => {
                real.put_if(key, bytes, real.get(key)?.map(|it| it.1).as_ref())
            }
            Some(Fault::Contended) => Ok(None),
            Some(Fault::Halved) => real.put_if(key, bytes.slice(..bytes.len() / 2), old.as_ref()),
            _ => real.put_if(key, bytes, old.as_ref()),
        })
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.call(self.fault(folder), folder, |real, folder| real.list(folder))
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.call(self.fault(key), key, |real, key| real.delete(key))
    }
}
