//! Asks the processor for memory before it is needed.

#![allow(unsafe_code)]

/// Starts loading the 128 bytes at `position`, which may lie past the end of `bytes`.
#[inline(always)]
#[allow(unused_unsafe, reason = "newer compilers know the instruction to be safe")]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn prefetch(bytes: &[u8], position: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in [0, 64] {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        let address = bytes.as_ptr().wrapping_add(position).wrapping_add(line);
        // SAFETY: every x86-64 has the instruction, and it faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) };
    }
}
