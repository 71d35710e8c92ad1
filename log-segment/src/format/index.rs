//! A segment's sparse index by offset and time. It is a cache, and can always be rebuilt.

use log_core::{LogId, Offset};

use super::{FileKind, Place, Producers, Put, Segment, take_list};

/// There is a point at the end of each batch that crosses a multiple of this many bytes.
const INTERVAL: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub place: Place,
    /// No entry of the segment before this place has a later timestamp.
    pub max_timestamp: i64,
}

impl Point {
    /// Stands for the timestamps of damaged batches, so that no search by time passes over them.
    pub const UNREADABLE: i64 = i64::MAX;

    pub fn end_of(segment: &Segment) -> Self {
        Self { place: segment.end(), max_timestamp: segment.max_timestamp }
    }

    /// Whether a batch of `length` bytes that ends at this point puts it in the index.
    #[inline]
    pub fn is_due(&self, length: u32) -> bool {
        self.place.position % INTERVAL < u64::from(length)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Index {
    /// The first is the start of the segment.
    pub points: Vec<Point>,
    /// How far the segment has been indexed.
    pub end: Point,
}

impl Index {
    pub fn new(segment: &Segment) -> Self {
        let start = Point { place: segment.start(), max_timestamp: i64::MIN };
        Self { points: vec![start], end: start }
    }

    fn last_where(&self, condition: impl FnMut(&Point) -> bool) -> Place {
        self.points[self.points.partition_point(condition).saturating_sub(1)].place
    }

    /// The last known place at or before `offset`.
    pub fn before(&self, offset: Offset) -> Place {
        self.last_where(|point| point.place.offset <= offset)
    }

    /// The last known place before which every timestamp is below `time`.
    pub fn before_time(&self, time: i64) -> Place {
        self.last_where(|point| point.max_timestamp < time)
    }

    /// The index of an active segment also holds the producers as they are at its end, so that a
    /// restart reads only what came after.
    pub fn encode(&self, id: LogId, segment: &Segment, producers: Option<&[u8]>) -> Vec<u8> {
        FileKind::Index.encode(id, |out| {
            out.put(&[segment.generation, segment.first_time.cast_unsigned()]);
            let points = self.points[1..].iter().chain([&self.end]).collect::<Vec<_>>();
            out.put_list(points.into_iter(), |out, Point { place, max_timestamp }| {
                out.put(&[place.position, place.offset.0, max_timestamp.cast_unsigned()]);
            });
            out.extend(producers.unwrap_or_default());
        })
    }

    /// As much of a stored index as lies within `segment`, which may have been cut since.
    pub fn decode(
        file: &[u8],
        id: LogId,
        segment: &Segment,
        max_producers: usize,
    ) -> Option<(Self, Option<Producers>)> {
        let parsed = FileKind::Index.decode(file, id, |rest| {
            let is_this = (rest.u64()?, rest.i64()?) == (segment.generation, segment.first_time);
            let points = take_list(rest, |rest| {
                let place = Place { position: rest.u64()?, offset: Offset(rest.u64()?) };
                Some(Point { place, max_timestamp: rest.i64()? })
            })?;
            is_this.then(|| (points, Producers::decode(rest, max_producers)))
        });
        let (mut points, mut producers) = parsed.ok()?;
        points.insert(0, Self::new(segment).end);
        let rises = |a: &Point, b: &Point| {
            a.place.position <= b.place.position && a.place.offset <= b.place.offset
        };
        if !points.is_sorted_by(rises) {
            return None;
        }
        let within = points.partition_point(|point| rises(point, &Point::end_of(segment)));
        if within < points.len() {
            points.truncate(within);
            producers = None;
        }
        let end = if points.len() > 1 { points.pop()? } else { points[0] };
        Some((Self { points, end }, producers))
    }

    /// No honest index file of `segment` is larger.
    pub fn max_bytes(segment: &Segment, max_producers: usize) -> u64 {
        (segment.bytes / INTERVAL * 48 + 4096).saturating_add(Producers::max_bytes(max_producers))
    }
}
