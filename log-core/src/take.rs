//! Reads little-endian fields off the front of a slice, and never past its end.

/// What is left of a slice that is being parsed. Every method gives `None` when it runs out.
#[derive(Clone, Copy, Debug)]
pub struct Take<'a>(pub &'a [u8]);

macro_rules! numbers {
    ($($name:ident),*) => {$(
        /// The next number.
        #[inline]
        pub fn $name(&mut self) -> Option<$name> {
            let (number, rest) = self.0.split_first_chunk()?;
            self.0 = rest;
            Some($name::from_le_bytes(*number))
        }
    )*};
}

impl<'a> Take<'a> {
    numbers!(u8, u16, u32, u64, i64, u128);

    /// The next `length` bytes.
    #[inline]
    pub fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        let (bytes, rest) = self.0.split_at_checked(length)?;
        self.0 = rest;
        Some(bytes)
    }

    /// A `u32` length, then that many bytes.
    #[inline]
    pub fn sized(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        self.bytes(length as usize)
    }
}
