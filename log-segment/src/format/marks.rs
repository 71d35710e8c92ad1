//! How far the log is durable and committed, as published after each sync.
//!
//! The marks only ever state what is already on disk. They tell a torn write, which lies past
//! them, from damage, which lies before; and they tell readers in other processes where to stop.

use log_core::{LogId, Offset};

use super::{FileKind, Flaw, Put, Segment};

/// The file holds the marks twice, in separate sectors, so that one flipped bit costs nothing.
const COPY_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marks {
    /// Rises with each publication.
    pub sequence: u64,
    /// The manifest has reached this revision.
    pub revision: u64,
    pub high_watermark: Offset,
    /// The active segment, as far as it is durable.
    pub active: Segment,
}

impl Marks {
    pub const FILE_BYTES: usize = 2 * COPY_BYTES;

    pub fn encode(&self, id: LogId) -> [u8; Self::FILE_BYTES] {
        let copy = FileKind::Marks.encode(id, |out| {
            out.put(&[self.sequence, self.revision, self.high_watermark.0]);
            Segment::encode(out, &self.active);
            if self.active.saved_bytes > 0 {
                out.put(&[self.active.saved_bytes]);
            }
        });
        let mut file = [0; Self::FILE_BYTES];
        for sector in file.chunks_mut(COPY_BYTES) {
            sector[..copy.len()].copy_from_slice(&copy);
        }
        file
    }

    /// The newer of the copies that are whole.
    pub fn decode(file: &[u8], id: LogId) -> Result<Self, Flaw> {
        let copies = file.chunks(COPY_BYTES).take(2).map(|copy| {
            FileKind::Marks.decode(copy, id, |rest| {
                let (sequence, revision) = (rest.u64()?, rest.u64()?);
                let high_watermark = Offset(rest.u64()?);
                let mut active = Segment::decode(rest)?;
                active.saved_bytes = rest.u64().unwrap_or(0);
                Some(Self { sequence, revision, high_watermark, active })
            })
        });
        let newest = copies.max_by_key(|copy| copy.ok().map(|marks| marks.sequence));
        newest.unwrap_or(Err(Flaw::CHECKSUM))
    }
}
