//! A read-only log that has no directory: all its entries are evicted, and the bucket's catalog
//! stands in for its manifest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use log_core::Offset;

use super::{Published, Tier};
use crate::Result;
use crate::format::{Binding, Head, Layout, Segment};
use crate::locks::Mutex;

/// A bucket charges by the request, so it is asked for news no more often than this.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Mirror {
    pub tier: Arc<dyn Tier>,
    binding: Arc<Binding>,
    /// Its lock is held during a request, and while the answer is applied.
    asked_at: Mutex<Instant>,
    published: Mutex<Arc<Published>>,
}

impl Mirror {
    pub fn open(url: &str, tier: Arc<dyn Tier>) -> Result<Self> {
        let published = Mutex::new(tier.refresh()?);
        let binding = Arc::new(Binding { url: url.into(), ..Binding::default() });
        Ok(Self { tier, binding, asked_at: Mutex::new(Instant::now()), published })
    }

    pub fn cursors(&self) -> Vec<(String, Offset)> {
        self.published.lock().summary.cursors().to_vec()
    }

    pub fn layout(&self) -> Layout {
        let published = self.published.lock().clone();
        let (offsets, summary) = (published.offsets(), &published.summary);
        let head = Head {
            first_offset: offsets.end,
            high_watermark: offsets.end,
            cut_floor: summary.cut_floor,
            clean: summary.clean,
            purged: summary.purged,
            evicted_from: Some(offsets.start).filter(|_| !offsets.is_empty()),
            bucket: Some(self.binding.clone()),
            ..Head::default()
        };
        let segments = vec![Segment::new(0, offsets.end, 0)];
        Layout { id: summary.id(), head, history: summary.history.clone(), segments }
    }

    /// Gives `apply` the newest layout, if it is time to ask or `is_urgent`.
    pub fn catch_up(&self, is_urgent: bool, apply: impl FnOnce(Layout)) -> Result<()> {
        let turn = if is_urgent { Some(self.asked_at.lock()) } else { self.asked_at.try_lock() };
        let Some(mut asked_at) = turn.filter(|at| is_urgent || at.elapsed() >= PAUSE) else {
            return Ok(());
        };
        let published = self.tier.refresh();
        *asked_at = Instant::now();
        *self.published.lock() = published?;
        apply(self.layout());
        Ok(())
    }
}
