//! A list of structs that C takes one at a time, with the texts and arrays that they point to.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use crate::pointer::given;
use crate::status::{c_text, guard_some, tidelog_status};

/// Copies that live as long as the list.
#[derive(Default)]
pub(crate) struct Kept {
    texts: Vec<CString>,
    numbers: Vec<Vec<u64>>,
}

impl Kept {
    pub fn text(&mut self, text: &str) -> *const c_char {
        self.texts.push(c_text(text));
        self.texts[self.texts.len() - 1].as_ptr()
    }

    pub fn numbers(&mut self, numbers: impl Iterator<Item = u64>) -> *const u64 {
        self.numbers.push(numbers.collect());
        self.numbers[self.numbers.len() - 1].as_ptr()
    }
}

pub(crate) struct Rows<T> {
    rows: Vec<T>,
    _kept: Kept,
    next: usize,
}

impl<T> Rows<T> {
    pub fn new<S>(items: &[S], row: impl Fn(&S, &mut Kept) -> T) -> Self {
        let mut kept = Kept::default();
        let rows = items.iter().map(|item| row(item, &mut kept)).collect();
        Self { rows, _kept: kept, next: 0 }
    }

    /// Points `out` at the next row, or at nothing after the last.
    pub fn next(
        list: Option<&mut Self>,
        out: Option<&mut MaybeUninit<*const T>>,
    ) -> tidelog_status {
        guard_some(|| {
            let out = given(out, "out")?.write(ptr::null());
            let Self { rows, next, .. } = given(list, "list")?;
            Ok(rows.get(*next).map(|row| (*out, *next) = (row, *next + 1)))
        })
    }
}
