//! The store's own files as bytes and back, without I/O. `docs/format.md` describes each.

mod frame;
mod history;
mod index;
mod layout;
mod marks;
mod producers;
mod segment;

pub(crate) use frame::{FileKind, Flaw, PREAMBLE_BYTES, Put, put_frame, take_frame, take_list};
pub(crate) use history::History;
pub(crate) use index::{Index, Point};
pub(crate) use layout::{Edit, Head, Layout, Role, Saved, Splice};
pub(crate) use marks::Marks;
pub use producers::PRODUCER_WINDOW;
pub(crate) use producers::Producers;
pub(crate) use segment::{Place, Segment};

/// Gives `bytes` to the parser of one kind of file, for fuzzing. Checksums are first made to hold,
/// since a fuzzer could not get past them.
#[doc(hidden)]
pub fn fuzz(kind: &str, bytes: &[u8]) {
    let id = log_core::LogId(1);
    let framed = |kind: FileKind, payloads: &mut dyn Iterator<Item = &[u8]>| {
        let mut file = kind.preamble(id);
        payloads.for_each(|payload| put_frame(&mut file, |out| out.extend(payload)));
        file
    };
    let whole = |kind| framed(kind, &mut [bytes].into_iter());
    match kind {
        "manifest" => {
            let edits = framed(FileKind::Manifest, &mut bytes.split(|&byte| byte == 0xA5));
            for file in [bytes, &edits] {
                if let Ok((layout, _)) = Layout::decode(file) {
                    assert_eq!(Layout::decode(&layout.encode()).map(|read| read.0), Ok(layout));
                }
            }
            let _ = (Marks::decode(bytes, id), Marks::decode(&whole(FileKind::Marks), id));
        }
        "index" => {
            let segment = Segment { bytes: 1 << 20, ..Segment::new(0, log_core::Offset(0), 0) };
            for file in [bytes, &whole(FileKind::Index)] {
                if let Some((index, _)) = Index::decode(file, id, &segment, 8) {
                    assert!(index.before(log_core::Offset(9)).position <= segment.bytes);
                }
            }
            let _ = segment.decode_header(&whole(FileKind::Segment), id, 8);
        }
        _ => crate::checkpoint::fuzz(bytes),
    }
}
