//! All that is asked of a bucket.

mod directory;
#[cfg(feature = "s3")]
mod s3;

use std::fmt::Debug;
use std::ops::Range;

use bytes::Bytes;
use log_segment::Result;

pub(crate) use self::directory::Directory;
#[cfg(feature = "s3")]
pub(crate) use self::s3::S3;

/// Names the contents that an object had, as an ETag does.
pub type Version = String;

/// A store of objects, whose keys have `/` between their parts.
///
/// A write is durable when it returns, and is seen whole or not at all. One that has failed may
/// still take effect, also later.
pub trait Objects: Debug + Send + Sync {
    /// An object and its version, or `None` if there is none.
    fn get(&self, key: &str) -> Result<Option<(Bytes, Version)>>;

    /// Part of an object: less where that ends early, and `None` if there is no such object.
    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>>;

    /// Stores an object if it has the `expected` version, or without one if it is missing. Gives
    /// its new version, or `None` if the condition did not hold.
    fn put_if(
        &self,
        key: &str,
        bytes: Bytes,
        expected: Option<&Version>,
    ) -> Result<Option<Version>>;

    /// The names of all the objects directly below `folder`.
    fn list(&self, folder: &str) -> Result<Vec<String>>;

    /// Removes an object, if it is there.
    fn delete(&self, key: &str) -> Result<()>;

    /// With `false`, every call is made on its caller's thread, as a simulation needs.
    fn is_worth_reading_ahead(&self) -> bool {
        true
    }
}
