//! The names of a log's files.

use log_core::Offset;

pub(crate) const MANIFEST: &str = "manifest";
pub(crate) const MARKS: &str = "marks";
pub(crate) const LOCK: &str = "lock";
/// Beside the logs of a family, not in one.
pub(crate) const JOURNAL: &str = "journal";
pub(crate) const SPARE: &str = "segment.spare";

/// The files that are named by an offset and a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Extension {
    Segment,
    Pack,
    Index,
    NewIndex,
    Checkpoint,
}

impl Extension {
    fn extension(self) -> &'static str {
        match self {
            Self::Segment => "log",
            Self::Pack => "pack",
            Self::Index => "index",
            Self::NewIndex => "index.new",
            Self::Checkpoint => "checkpoint",
        }
    }

    pub fn holds_entries(self) -> bool {
        matches!(self, Self::Segment | Self::Pack)
    }

    pub fn name(self, offset: Offset, generation: u64) -> String {
        format!("{offset:020}-{generation}.{}", self.extension())
    }

    /// The parts of a name that [`Self::name`] made. Any other file is not ours.
    pub fn parse(name: &str) -> Option<(Self, Offset, u64)> {
        let (offset, rest) = name.split_once('-')?;
        let (generation, extension) = rest.split_once('.')?;
        let kinds = [Self::Segment, Self::Pack, Self::Index, Self::NewIndex, Self::Checkpoint];
        let kind = kinds.into_iter().find(|kind| kind.extension() == extension)?;
        let (offset, generation) = (Offset(offset.parse().ok()?), generation.parse().ok()?);
        (kind.name(offset, generation) == name).then_some((kind, offset, generation))
    }
}
