//! The journal's file: a head, then two halves that laps of groups fill in turn.

use std::ops::Range;

use log_core::{LogId, Take};

use super::{FileKind, Flaw, Put, put_frame, take_frame, take_list};

/// The second copy of the head starts here, and every group at a multiple of this.
const SECTOR: usize = 512;
/// Where the first half starts.
const HALVES_AT: u64 = 4096;
const MAX_LAP_BYTES: u64 = 1 << 30;

/// What a manifest says while the active segment may lack bytes that only the journal has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lease {
    /// The journal's id.
    pub journal: u64,
    /// Tells the log's records from those of its earlier leases, and of other logs of its name.
    pub token: u64,
}

impl Lease {
    /// What a repair leaves in place of a lease whose journal is lost. No journal has this id.
    pub const GIVEN_UP: Self = Self { journal: 0, token: 0 };

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put(&[self.journal, self.token]);
    }

    pub fn decode(rest: &mut Take<'_>) -> Option<Self> {
        Some(Self { journal: rest.u64()?, token: rest.u64()? })
    }
}

/// One write to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Redo<'a> {
    /// The log's directory.
    pub name: &'a str,
    pub token: u64,
    pub generation: u64,
    pub position: u64,
    pub bytes: &'a [u8],
}

impl<'a> Redo<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(40 + self.name.len() + self.bytes.len());
        out.put(&[self.token, self.generation, self.position]);
        for part in [self.name.as_bytes(), self.bytes] {
            out.put(&[part.len() as u64]);
            out.extend_from_slice(part);
        }
        out
    }

    fn decode(rest: &mut Take<'a>) -> Option<Self> {
        let (token, generation) = (rest.u64()?, rest.u64()?);
        let position = rest.u64().filter(|position| *position < 1 << 62)?;
        let mut part = || rest.u64().and_then(|length| rest.bytes(length.try_into().ok()?));
        let name = str::from_utf8(part()?).ok().filter(|name| !name.contains('/'))?;
        Some(Self { name, token, generation, position, bytes: part()? })
    }
}

/// Says which lap is being written. It is durable before any group of that lap is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JournalHead {
    /// Random, and known to no client, so that no entry can pass for a group.
    pub id: u64,
    pub lap: u64,
    /// The size of a half.
    pub lap_bytes: u64,
    /// How much of the lap before may still be needed.
    pub previous_bytes: u64,
}

impl JournalHead {
    pub const FILE_BYTES: usize = 2 * SECTOR;

    /// Both copies.
    pub fn encode(&self) -> Vec<u8> {
        let fields = |out: &mut Vec<u8>| out.put(&[self.lap, self.lap_bytes, self.previous_bytes]);
        let mut copy = FileKind::Journal.encode(LogId(self.id.into()), fields);
        copy.resize(SECTOR, 0);
        copy.repeat(2)
    }

    /// The later of the copies that are whole.
    pub fn decode(file: &[u8]) -> Result<Self, Flaw> {
        let copies: Vec<_> = file.chunks(SECTOR).take(2).map(Self::decode_copy).collect();
        let latest = copies.iter().flatten().max_by_key(|head| head.lap);
        latest.map_or_else(|| copies.first().copied().unwrap_or(Err(Flaw::CHECKSUM)), |it| Ok(*it))
    }

    fn decode_copy(copy: &[u8]) -> Result<Self, Flaw> {
        let (id, _) = FileKind::Journal.open(copy)?;
        FileKind::Journal.decode(copy, id, |rest| {
            let lap = rest.u64().filter(|lap| (1..1 << 62).contains(lap))?;
            let lap_bytes = rest.u64().filter(|bytes| *bytes <= MAX_LAP_BYTES)?;
            let previous_bytes = rest.u64().filter(|bytes| *bytes <= lap_bytes)?;
            Some(Self { id: id.0.try_into().ok()?, lap, lap_bytes, previous_bytes })
        })
    }

    /// The file with the tokens whose records found no log.
    pub fn encode_unclaimed(&self, tokens: &[u64]) -> Vec<u8> {
        let list = |out: &mut Vec<u8>| out.put_list(tokens.iter(), |out, it| out.put(&[*it]));
        FileKind::Journal.encode(LogId(self.id.into()), list)
    }

    /// One that an earlier journal has left says nothing.
    pub fn decode_unclaimed(&self, file: &[u8]) -> Option<Vec<u64>> {
        match FileKind::Journal.decode(file, LogId(self.id.into()), |it| take_list(it, Take::u64)) {
            Err(Flaw::FOREIGN) => Some(Vec::new()),
            tokens => tokens.ok(),
        }
    }

    /// Where in the file a lap lies.
    pub fn half(&self, lap: u64) -> Range<u64> {
        let start = HALVES_AT + lap % 2 * self.lap_bytes;
        start..start + self.lap_bytes
    }

    /// How much of a half a group with so many bytes of records takes.
    pub fn group_bytes(record_bytes: usize) -> u64 {
        (32 + record_bytes).next_multiple_of(SECTOR) as u64
    }

    /// Makes `out` the group of these encoded records, for `at` bytes into the current lap.
    pub fn put_group<'a>(
        &self,
        at: u64,
        records: impl Iterator<Item = &'a [u8]>,
        out: &mut Vec<u8>,
    ) {
        out.clear();
        put_frame(out, |out| {
            out.put(&[self.id, self.lap, at]);
            records.for_each(|record| out.extend_from_slice(record));
        });
        out.resize(out.len().next_multiple_of(SECTOR), 0);
    }

    /// Adds the records of every whole group of `lap` in `half` to `found`. It gives where the last
    /// group ends, or `None` if one before that is missing. A group is written only once all before
    /// it are durable, so that is damage and no torn write.
    pub fn take_groups<'a>(
        &self,
        lap: u64,
        half: &'a [u8],
        found: &mut Vec<Redo<'a>>,
    ) -> Option<u64> {
        let (mut at, mut end, mut has_hole) = (0, 0, false);
        while at < half.len() {
            let Some((records, bytes)) = self.take_group(lap, half, at) else {
                at += SECTOR;
                continue;
            };
            found.extend(records);
            has_hole |= at != end;
            end = at + bytes;
            at = end;
        }
        (!has_hole).then_some(end as u64)
    }

    fn take_group<'a>(
        &self,
        lap: u64,
        half: &'a [u8],
        at: usize,
    ) -> Option<(Vec<Redo<'a>>, usize)> {
        // Its place is looked at first, since most sectors start no group.
        let mut place = Take(half.get(at + 8..)?);
        if [place.u64()?, place.u64()?, place.u64()?] != [self.id, lap, at as u64] {
            return None;
        }
        let mut rest = take_frame(&mut Take(&half[at..]))?;
        rest.bytes(24)?;
        let (bytes, mut records) = (Self::group_bytes(rest.0.len()) as usize, Vec::new());
        while !rest.0.is_empty() {
            records.push(Redo::decode(&mut rest)?);
        }
        Some((records, bytes))
    }
}
