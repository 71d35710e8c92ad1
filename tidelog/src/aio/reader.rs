//! The async reader. It holds the state of the blocking one too.

use std::future::poll_fn;

use crate::kind::{ClusterReader, Kind, either};
use crate::{Entry, Offset, Result, local};

/// A [`Reader`](crate::Reader) for async code. Its futures may be dropped at any point without
/// losing an entry.
#[derive(Debug)]
pub struct Reader {
    pub(crate) kind: Kind<local::Reader, ClusterReader>,
}

impl Reader {
    /// The offset that it reads next, which is what to commit to a cursor.
    #[inline]
    pub fn next_offset(&self) -> Offset {
        either!(&self.kind, reader => reader.next_offset())
    }

    /// The next entry, or `None` at the end of the log or of the range. After an error, the next
    /// call tries the same offset again.
    #[inline]
    pub async fn next(&mut self) -> Option<Result<Entry>> {
        either!(&mut self.kind, reader => {
            if reader.needs_fetch()
                && let Err(error) = poll_fn(|context| reader.poll_fetch(context)).await
            {
                return Some(Err(error));
            }
            let next = reader.next();
            if let Some(Err(_)) = next {
                // An iterator follows an error with one `None`, which must not pass for the end.
                reader.next();
            }
            next
        }, reader.as_async().next().await)
    }

    /// Waits until there is more to read. `false` at the end of the range.
    pub async fn wait(&mut self) -> Result<bool> {
        either!(&mut self.kind, reader => poll_fn(|context| reader.poll_wait(context)).await,
            reader.as_async().wait().await)
    }
}
