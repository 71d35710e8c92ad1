//! The types of Kafka's protocol, and [`message!`], which makes a message of them.
//!
//! No count or length is believed: one that is larger than the rest of its frame is refused before
//! anything is allocated, and a decoded request takes a bounded multiple of its size.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};

/// The most memory that one request may take besides its records, in all and for each of its bytes.
const MAX_MEMORY: usize = 16 << 20;
const MEMORY_PER_BYTE: usize = 32;
/// The most items in all the arrays of one request.
const MAX_ITEMS: usize = 1 << 17;
/// Records of this size are sent from where they are, and not copied.
pub(crate) const BORROWED_BYTES: usize = 4 << 10;

/// Why a request cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed(pub &'static str);

impl From<Malformed> for io::Error {
    fn from(Malformed(cause): Malformed) -> Self {
        Self::new(io::ErrorKind::InvalidData, format!("a Kafka request is malformed: {cause}"))
    }
}

const SHORT: Malformed = Malformed("it is shorter than it says");

/// How the fields of one message are laid out.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Layout {
    pub version: i16,
    /// Whether lengths are varints, and each struct ends with tagged fields.
    pub is_flexible: bool,
}

pub(crate) struct Reader {
    rest: Bytes,
    pub layout: Layout,
    memory: usize,
    memory_limit: usize,
    items: usize,
}

impl Reader {
    pub fn new(frame: Bytes) -> Self {
        let memory_limit = frame.len().saturating_mul(MEMORY_PER_BYTE).min(MAX_MEMORY);
        Self { rest: frame, layout: Layout::default(), memory: 0, memory_limit, items: 0 }
    }

    /// What has been allocated for the fields so far.
    pub fn memory(&self) -> usize {
        self.memory
    }

    pub fn read<T: Field>(&mut self) -> Result<T, Malformed> {
        T::read(self)
    }

    fn take(&mut self, length: usize) -> Result<Bytes, Malformed> {
        (length <= self.rest.len()).then(|| self.rest.split_to(length)).ok_or(SHORT)
    }

    fn varint(&mut self) -> Result<u32, Malformed> {
        let mut value = 0u64;
        for shift in [0, 7, 14, 21, 28] {
            let byte = self.rest.try_get_u8().map_err(|_| SHORT)?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return value.try_into().map_err(|_| SHORT);
            }
        }
        Err(Malformed("a varint has more than five bytes"))
    }

    /// A length or a count, or `None` for null. Without the flexible layout it is a `T`.
    fn length<T: Field + Into<i64>>(&mut self) -> Result<Option<usize>, Malformed> {
        let length = match self.layout.is_flexible {
            true => i64::from(self.varint()?) - 1,
            false => self.read::<T>()?.into(),
        };
        match usize::try_from(length) {
            Ok(length) if length > self.rest.len() => Err(SHORT),
            length => Ok(length.ok()),
        }
    }

    fn allocate(&mut self, bytes: usize) -> Result<(), Malformed> {
        self.memory = self.memory.saturating_add(bytes);
        (self.memory <= self.memory_limit).then_some(()).ok_or(Malformed("it has too much in it"))
    }

    fn count_items(&mut self, count: usize) -> Result<(), Malformed> {
        self.items = self.items.saturating_add(count);
        (self.items <= MAX_ITEMS).then_some(()).ok_or(Malformed("it lists over 131,072 items"))
    }

    /// Ends a struct. No tagged field of a request means anything to this server.
    pub fn skip_tagged_fields(&mut self) -> Result<(), Malformed> {
        if self.layout.is_flexible {
            let count = self.varint()?;
            self.count_items(count as usize)?;
            for _ in 0..count {
                let (_tag, length) = (self.varint()?, self.varint()?);
                self.take(length as usize)?;
            }
        }
        Ok(())
    }
}

pub(crate) struct Writer {
    parts: Vec<Bytes>,
    open: BytesMut,
    pub layout: Layout,
}

impl Writer {
    pub fn new(layout: Layout) -> Self {
        Self { parts: Vec::new(), open: BytesMut::with_capacity(256), layout }
    }

    pub fn write(&mut self, field: &impl Field) {
        field.write(self);
    }

    /// `width` is the size of a length without the flexible layout.
    fn length(&mut self, length: Option<usize>, width: usize) {
        let length = length.map_or(-1, |length| length as i64);
        if !self.layout.is_flexible {
            return self.open.put_int(length, width);
        }
        let mut rest = length + 1;
        while rest >= 0x80 {
            self.open.put_u8(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.open.put_u8(rest as u8);
    }

    /// Ends a struct.
    pub fn no_tagged_fields(&mut self) {
        if self.layout.is_flexible {
            self.open.put_u8(0);
        }
    }

    /// The message in parts, none of which is empty.
    pub fn finish(mut self) -> Vec<Bytes> {
        self.parts.push(self.open.freeze());
        self.parts.retain(|part| !part.is_empty());
        self.parts
    }
}

pub(crate) trait Field: Sized {
    fn read(reader: &mut Reader) -> Result<Self, Malformed>;
    fn write(&self, writer: &mut Writer);
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn read(reader: &mut Reader) -> Result<Self, Malformed> {
                let mut bytes = [0; size_of::<Self>()];
                reader.rest.try_copy_to_slice(&mut bytes).map_err(|_| SHORT)?;
                Ok(Self::from_be_bytes(bytes))
            }

            fn write(&self, writer: &mut Writer) {
                writer.open.put_slice(&self.to_be_bytes());
            }
        }
    )*};
}

numbers!(i8, i16, i32, i64, u128);

/// Zero stands for none.
pub(crate) type Uuid = u128;

impl Field for bool {
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        Ok(reader.read::<i8>()? != 0)
    }

    fn write(&self, writer: &mut Writer) {
        writer.write(&i8::from(*self));
    }
}

/// A type that follows its length, and can be null as an `Option`.
pub(crate) trait Counted: Sized {
    /// The type of its length without the flexible layout.
    type Length: Field + Into<i64>;

    fn read_counted(reader: &mut Reader, length: usize) -> Result<Self, Malformed>;
    fn write_counted(&self, writer: &mut Writer);
}

impl<T: Counted> Field for T {
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.read::<Option<T>>()?.ok_or(Malformed("a field is null that may not be"))
    }

    fn write(&self, writer: &mut Writer) {
        self.write_counted(writer);
    }
}

impl<T: Counted> Field for Option<T> {
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.length::<T::Length>()?.map(|length| T::read_counted(reader, length)).transpose()
    }

    fn write(&self, writer: &mut Writer) {
        match self {
            Some(value) => value.write_counted(writer),
            None => writer.length(None, size_of::<T::Length>()),
        }
    }
}

const MAX_STRING: usize = i16::MAX as usize;

impl Counted for String {
    type Length = i16;

    fn read_counted(reader: &mut Reader, length: usize) -> Result<Self, Malformed> {
        if length > MAX_STRING {
            return Err(Malformed("a string has over 32,767 bytes"));
        }
        reader.allocate(length)?;
        let text = reader.take(length)?;
        str::from_utf8(&text).map(Self::from).map_err(|_| Malformed("a string is not UTF-8"))
    }

    /// Only an error's message can be too long, if it quotes the request. It is cut.
    fn write_counted(&self, writer: &mut Writer) {
        let text = (0..=self.len().min(MAX_STRING)).rev().find_map(|end| self.get(..end));
        let text = text.unwrap_or_default();
        writer.length(Some(text.len()), 2);
        writer.open.put_slice(text.as_bytes());
    }
}

/// They are copied, so that keeping them does not keep the request.
impl Counted for Bytes {
    type Length = i32;

    fn read_counted(reader: &mut Reader, length: usize) -> Result<Self, Malformed> {
        reader.allocate(length)?;
        Ok(Self::copy_from_slice(&reader.take(length)?))
    }

    fn write_counted(&self, writer: &mut Writer) {
        writer.length(Some(self.len()), 4);
        writer.open.put_slice(self);
    }
}

impl<T: Field> Counted for Vec<T> {
    type Length = i32;

    fn read_counted(reader: &mut Reader, count: usize) -> Result<Self, Malformed> {
        reader.count_items(count)?;
        reader.allocate(count.saturating_mul(size_of::<T>()))?;
        let mut items = Self::with_capacity(count);
        for _ in 0..count {
            items.push(reader.read()?);
        }
        Ok(items)
    }

    fn write_counted(&self, writer: &mut Writer) {
        writer.length(Some(self.len()), 4);
        self.iter().for_each(|item| writer.write(item));
    }
}

/// Record batches, in pieces that lie end to end. A request's are one piece of its frame.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Records(pub Vec<Bytes>);

impl Counted for Records {
    type Length = i32;

    fn read_counted(reader: &mut Reader, length: usize) -> Result<Self, Malformed> {
        reader.allocate(size_of::<Bytes>())?;
        Ok(Self(vec![reader.take(length)?]))
    }

    fn write_counted(&self, writer: &mut Writer) {
        writer.length(Some(self.0.iter().map(Bytes::len).sum()), 4);
        for piece in &self.0 {
            match piece.len() < BORROWED_BYTES {
                true => writer.open.put_slice(piece),
                false => writer.parts.extend([writer.open.split().freeze(), piece.clone()]),
            }
        }
    }
}

/// Declares messages, and the structs in them, with their fields in the order of the wire.
///
/// A field that only some versions have names those, as in `rack: String [3..]`. In the others it
/// has its default, which is its type's unless it is given, as in `epoch: i32 [9..] = -1`.
macro_rules! message {
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    ($(
        $(#[$doc:meta])*
        $name:ident { $($field:ident: $type:ty $([$versions:expr])? $(= $default:expr)?),* $(,)? }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct $name { $(pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $crate::wire::message!(@default $($default)?)),* }
            }
        }

        impl $crate::wire::Field for $name {
            fn read(reader: &mut $crate::wire::Reader) -> Result<Self, $crate::wire::Malformed> {
                let mut message = Self::default();
                $(if true $(&& ($versions).contains(&reader.layout.version))? {
                    message.$field = reader.read()?;
                })*
                reader.skip_tagged_fields().map(|()| message)
            }

            fn write(&self, writer: &mut $crate::wire::Writer) {
                $(if true $(&& ($versions).contains(&writer.layout.version))? {
                    writer.write(&self.$field);
                })*
                writer.no_tagged_fields();
            }
        }
    )*};
}

pub(crate) use message;
