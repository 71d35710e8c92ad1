//! Splits input into lines as it arrives, in bounded memory and without waiting for more.

use std::io::{self, Read};

const READ_BYTES: usize = 1 << 20;

pub struct Lines<R> {
    input: R,
    buffer: Vec<u8>,
    /// The bytes that have been read and not handed out.
    start: usize,
    end: usize,
    /// There is no newline from `start` up to here.
    searched: usize,
    is_at_end: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: Vec::new(), start: 0, end: 0, searched: 0, is_at_end: false }
    }

    /// Blocks for more input, and says whether there may be more lines.
    pub fn fill(&mut self) -> io::Result<bool> {
        if self.is_at_end {
            return Ok(false);
        }
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.end, self.searched) = (self.end - self.start, self.searched - self.start);
            self.start = 0;
        }
        self.buffer.resize(self.buffer.len().max(self.end + READ_BYTES), 0);
        match self.input.read(&mut self.buffer[self.end..self.end + READ_BYTES]) {
            Ok(read) => (self.end, self.is_at_end) = (self.end + read, read == 0),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// The next line that has arrived whole, without its newline. The last one needs none.
    pub fn next_line(&mut self) -> Option<&[u8]> {
        let (line, next) = match memchr::memchr(b'\n', &self.buffer[self.searched..self.end]) {
            Some(at) => (self.start..self.searched + at, self.searched + at + 1),
            None if self.is_at_end && self.start < self.end => (self.start..self.end, self.end),
            None => {
                self.searched = self.end;
                return None;
            }
        };
        (self.start, self.searched) = (next, next);
        Some(&self.buffer[line])
    }

    /// How much there is of a line whose end has not arrived.
    pub fn unfinished_bytes(&self) -> usize {
        self.end - self.start
    }
}
