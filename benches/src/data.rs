//! Seeded, incompressible values that cost nothing to make.

use std::sync::LazyLock;

const POOL_BYTES: usize = 1 << 20;

static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut pool = vec![0; POOL_BYTES + 4096];
    fastrand::Rng::with_seed(1).fill(&mut pool);
    pool
});

/// Value number `index` of writer `thread`.
#[inline]
pub fn value(thread: u64, index: u64, size: usize) -> &'static [u8] {
    &POOL[(thread * 7919 + index * (size as u64 + 1)) as usize % POOL_BYTES..][..size]
}

/// A sum over values that does not depend on their order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub count: u64,
    sum: u64,
}

impl Tally {
    pub fn add(&mut self, value: &[u8]) {
        self.count += 1;
        self.sum += u64::from(crc32fast::hash(value));
    }

    /// Looks at the value's first bytes only, so that a timed read measures the store.
    #[inline]
    pub fn touch(&mut self, value: &[u8]) {
        self.count += 1;
        self.sum += u64::from(u32::from_le_bytes(*value.first_chunk().unwrap()));
    }
}
