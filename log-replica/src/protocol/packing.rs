//! Packs one replica's sealed segments. A pack gives the same batches back, so each replica packs
//! by itself, and no other needs to know.

use std::time::Duration;

use log_segment::Error;

use super::context::Context;
use super::job::Work;

#[derive(Default)]
pub(super) struct Packer {
    is_packing: bool,
    /// When a job last left a segment unpacked, because that is damaged or the disk is full.
    stalled_at: Option<Duration>,
    error: Option<Error>,
}

impl Packer {
    pub fn advance(&mut self, cx: &mut Context) {
        let is_resting = self.stalled_at.is_some_and(|at| cx.since(at) < cx.config.clean_interval);
        // Until a directory is admitted, its log may turn out not to be the cluster's.
        if self.is_packing || is_resting || !cx.is_admitted() || cx.failure().is_some() {
            return;
        }
        self.is_packing = cx.log.is_packing_due();
        if self.is_packing { cx.start(Work::Pack) } else { self.error = None }
    }

    pub fn on_packed(&mut self, cx: &Context, result: Result<bool, Error>) {
        let has_stalled = !matches!(result, Ok(true)) && cx.log.is_packing_due();
        (self.is_packing, self.stalled_at) = (false, has_stalled.then_some(cx.now));
        // Damage is reported, and mended, as any other that a read has met.
        let error = result.err().filter(|error| error.damage().is_none());
        if let (None, Some(error)) = (&self.error, &error) {
            tracing::warn!(%error, "packing failed, and will be tried again");
        }
        self.error = error;
    }

    pub fn problem(&self) -> Option<String> {
        Some(format!("packing failed, and will be tried again: {}", self.error.as_ref()?))
    }
}
