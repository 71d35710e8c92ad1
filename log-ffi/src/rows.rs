//! A list of structs that C takes one at a time, with the texts that they point to.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use crate::pointer::given;
use crate::status::{c_text, guard_some, tidelog_status};

#[derive(Default)]
pub(crate) struct Texts(Vec<CString>);

impl Texts {
    /// A copy that lives as long as the list.
    pub fn keep(&mut self, text: &str) -> *const c_char {
        self.0.push(c_text(text));
        self.0[self.0.len() - 1].as_ptr()
    }
}

pub(crate) struct Rows<T> {
    rows: Vec<T>,
    _texts: Texts,
    next: usize,
}

impl<T> Rows<T> {
    pub fn new<S>(items: &[S], row: impl Fn(&S, &mut Texts) -> T) -> Self {
        let mut texts = Texts::default();
        let rows = items.iter().map(|item| row(item, &mut texts)).collect();
        Self { rows, _texts: texts, next: 0 }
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
