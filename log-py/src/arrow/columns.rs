//! Copies entries into the columns of one record batch, whose size is bounded.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BinaryArray, Int32Array, Int64Array, ListArray, RecordBatch, StructArray,
    TimestampMillisecondArray,
};
use arrow_buffer::{Buffer, NullBufferBuilder, OffsetBuffer};
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use tidelog::{Entry, TopicEntry};

/// A batch ends once it has this size. No entry is past 1 GiB, so positions fit in 32 bits.
const BATCH_BYTES: usize = 4 << 20;
/// What a row takes beside the entry's own bytes: two numbers and three positions.
const ROW_BYTES: usize = 2 * 8 + 3 * 4;
const TIME_ZONE: &str = "UTC";

/// Not a map, since a name may repeat; and not text, since it may be any bytes.
fn header_fields() -> Fields {
    let field = |name, is_nullable| Field::new(name, DataType::Binary, is_nullable);
    [field("name", false), field("value", true)].into_iter().collect()
}

fn header() -> FieldRef {
    Field::new_list_field(DataType::Struct(header_fields()), false).into()
}

pub fn schema(is_topic: bool) -> SchemaRef {
    let time = DataType::Timestamp(TimeUnit::Millisecond, Some(TIME_ZONE.into()));
    let mut fields = vec![
        Field::new("offset", DataType::Int64, false),
        Field::new("timestamp", time, false),
        Field::new("key", DataType::Binary, true),
        Field::new("value", DataType::Binary, true),
        Field::new("headers", DataType::List(header()), false),
    ];
    fields.extend(is_topic.then(|| Field::new("partition", DataType::Int32, false)));
    Arc::new(Schema::new(fields))
}

#[derive(Default)]
pub struct Columns {
    /// Empty for a log.
    partitions: Vec<i32>,
    offsets: Vec<i64>,
    timestamps: Vec<i64>,
    keys: BinaryColumn,
    values: BinaryColumn,
    header_ends: Ends,
    header_names: BinaryColumn,
    header_values: BinaryColumn,
    bytes: usize,
}

impl Columns {
    #[inline]
    pub fn push(&mut self, entry: &Entry) {
        let parts = entry.parts();
        // No offset is past `i64::MAX`.
        self.offsets.push(entry.offset().0 as i64);
        self.timestamps.push(parts.timestamp().unwrap_or(entry.append_time()));
        self.keys.push(parts.key());
        self.values.push(parts.value());
        for (name, value) in parts.headers().nullable() {
            self.header_names.push(Some(name));
            self.header_values.push(value);
        }
        self.header_ends.0.push(self.header_names.ends.0.len() as i32 - 1);
        self.bytes += ROW_BYTES + parts.bytes();
    }

    pub fn push_of_topic(&mut self, entry: &TopicEntry) {
        self.partitions.push(entry.partition as i32);
        self.push(entry);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    /// The rows that have been pushed since the last call.
    pub(super) fn take(&mut self) -> Result<RecordBatch, ArrowError> {
        let pairs = vec![self.header_names.take()?, self.header_values.take()?];
        let pairs = Arc::new(StructArray::try_new(header_fields(), pairs, None)?);
        let timestamps = TimestampMillisecondArray::new(take(&mut self.timestamps).into(), None);
        let mut columns: Vec<ArrayRef> = vec![
            Arc::new(Int64Array::new(take(&mut self.offsets).into(), None)),
            Arc::new(timestamps.with_timezone(TIME_ZONE)),
            self.keys.take()?,
            self.values.take()?,
            Arc::new(ListArray::try_new(header(), self.header_ends.take(), pairs, None)?),
        ];
        let is_topic = !self.partitions.is_empty();
        if is_topic {
            columns.push(Arc::new(Int32Array::new(take(&mut self.partitions).into(), None)));
        }
        self.bytes = 0;
        RecordBatch::try_new(schema(is_topic), columns)
    }
}

fn take<T: arrow_buffer::ArrowNativeType>(items: &mut Vec<T>) -> Buffer {
    let buffer = Buffer::from_vec(items.clone());
    items.clear();
    buffer
}

/// Where each row ends, after a 0 for the start of the first.
struct Ends(Vec<i32>);

impl Default for Ends {
    fn default() -> Self {
        Self(vec![0])
    }
}

impl Ends {
    fn take(&mut self) -> OffsetBuffer<i32> {
        let ends = OffsetBuffer::new(take(&mut self.0).into());
        self.0.push(0);
        ends
    }
}

struct BinaryColumn {
    ends: Ends,
    bytes: Vec<u8>,
    nulls: NullBufferBuilder,
}

impl Default for BinaryColumn {
    fn default() -> Self {
        Self { ends: Ends::default(), bytes: Vec::new(), nulls: NullBufferBuilder::new(0) }
    }
}

impl BinaryColumn {
    #[inline(always)]
    fn push(&mut self, bytes: Option<&[u8]>) {
        if let Some(bytes) = bytes {
            self.bytes.extend_from_slice(bytes);
        }
        self.nulls.append(bytes.is_some());
        self.ends.0.push(self.bytes.len() as i32);
    }

    fn take(&mut self) -> Result<ArrayRef, ArrowError> {
        let (ends, bytes) = (self.ends.take(), take(&mut self.bytes));
        Ok(Arc::new(BinaryArray::try_new(ends, bytes, self.nulls.finish())?))
    }
}
