//! The async reader. It holds the state of the blocking one too.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::helpers::Helpers;
use crate::kind::{ClusterReader, Kind, either};
use crate::{Entry, Offset, Result, local};

/// A [`Reader`](crate::Reader) for async code. Its futures may be dropped at any point without
/// losing an entry.
#[derive(Debug)]
pub struct Reader {
    pub(crate) kind: Kind<local::Reader, ClusterReader>,
    pub(crate) helpers: Arc<Helpers>,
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
            let next = reader.next();
            if let Some(Err(_)) = next {
                // An iterator follows an error with one `None`, which must not pass for the end.
                reader.next();
            }
            next
        }, reader.as_async().next().await)
    }

    /// Waits until there is more to read. `false` at the end of the range.
    ///
    /// A directory's writer may be another process, so a directory is looked at every 5 ms.
    pub async fn wait(&mut self) -> Result<bool> {
        either!(&mut self.kind, reader => poll_fn(|context| {
            let has_more = reader.wait(Duration::ZERO)?;
            if has_more || reader.is_done() {
                return Poll::Ready(Ok(has_more));
            }
            self.helpers.wake_soon(context.waker())?;
            Poll::Pending
        }).await, reader.as_async().wait().await)
    }
}
