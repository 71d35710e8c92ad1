//! Numbers in as few bytes as they need: seven bits to a byte, lowest first. Signed ones are
//! zigzag-coded, as in Kafka's records.

use alloc::vec::Vec;

use crate::Take;

#[inline]
pub(crate) fn put_unsigned(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63).cast_unsigned()
}

#[inline]
pub(crate) fn put_signed(out: &mut Vec<u8>, number: i64) {
    put_unsigned(out, zigzag(number));
}

/// How many bytes [`put_signed`] adds.
#[inline]
pub(crate) fn signed_bytes(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

impl Take<'_> {
    #[inline(always)]
    fn varint(&mut self, max_bytes: u32) -> Option<u64> {
        let mut number = 0;
        for index in 0..max_bytes {
            let byte = self.u8()?;
            number |= u64::from(byte & 0x7F) << (7 * index);
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    #[inline(always)]
    pub(crate) fn var_u64(&mut self) -> Option<u64> {
        self.varint(10)
    }

    #[inline(always)]
    pub(crate) fn var_u32(&mut self) -> Option<u32> {
        self.varint(5)?.try_into().ok()
    }

    #[inline(always)]
    pub(crate) fn var_i64(&mut self) -> Option<i64> {
        self.var_u64().map(|it| (it >> 1).cast_signed() ^ -(it & 1).cast_signed())
    }

    #[inline(always)]
    pub(crate) fn var_i32(&mut self) -> Option<i32> {
        self.var_u32().map(|it| (it >> 1).cast_signed() ^ -(it & 1).cast_signed())
    }
}
