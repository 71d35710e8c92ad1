//! The metrics that come from the disk and the coordinator: sizes, and how far cursors and groups lag.
//!
//! Either source may hang. A scrape waits briefly, and then shows the last figures that it had.

use std::sync::Arc;
use std::time::Duration;

use log_core::Offset;
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::time::timeout;

use crate::node::host::Host;
use crate::node::host::topics::lag;
use crate::node::partition::cursors;
use crate::runtime::unblock;

const PATIENCE: Duration = Duration::from_secs(1);
/// Clients make cursors and groups at will, so only this many of each get a series: those that lag
/// the most.
const LAG_SERIES: usize = 100;

#[derive(Default)]
pub(super) struct Usage {
    log_and_free_bytes: Mutex<Option<[u64; 2]>>,
    cursors: Mutex<Vec<(String, Offset)>>,
    /// Each group with a topic, and its lag there.
    groups: Mutex<Vec<(String, String, u64)>>,
    /// Held while the disk is asked, so that a hung one ties up one thread and no more.
    measuring: Arc<tokio::sync::Mutex<()>>,
}

/// prometheus-client writes a label's value as it is, so a quote in a name would end it.
fn label(name: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '"' | '\n' => c.escape_default().to_string(),
        // The format has no escapes for these, so they become visible text such as `\r`.
        _ if c.is_control() => format!("\\{}", c.escape_default()),
        _ => c.to_string(),
    };
    name.chars().map(escape).collect()
}

impl Usage {
    pub async fn refresh(&self, host: &Host) {
        let groups = async {
            if let Ok(mut lags) = lag::measure(host).await {
                lags.sort_by_key(|(.., lag)| std::cmp::Reverse(*lag));
                lags.truncate(LAG_SERIES);
                *self.groups.lock() = lags;
            }
        };
        let Ok(log) = host.default_log.log() else { return drop(timeout(PATIENCE, groups).await) };
        let sizes = async {
            let turn = self.measuring.clone().lock_owned().await;
            let stats = unblock(move || {
                let _turn = turn;
                log.stats()
            });
            if let Ok(stats) = stats.await {
                *self.log_and_free_bytes.lock() = Some([stats.bytes, stats.free_bytes]);
            }
        };
        let cursors = async {
            if let Ok(mut cursors) = cursors::list(&*host.default_log).await {
                cursors.sort_by_key(|(_, offset)| *offset);
                cursors.truncate(LAG_SERIES);
                *self.cursors.lock() = cursors;
            }
        };
        let _ = timeout(PATIENCE, async { tokio::join!(sizes, cursors, groups) }).await;
    }

    pub fn register(&self, registry: &mut Registry, high_watermark: Offset) {
        if let Some(sizes) = *self.log_and_free_bytes.lock() {
            let [log, free] = sizes.map(|bytes| ConstGauge::new(bytes.cast_signed()));
            registry.register("log_bytes", "The size of this node's segments", log);
            registry.register("disk_free_bytes", "The room left on the log's disk", free);
        }
        let lags = Family::<[(&str, String); 1], Gauge>::default();
        for (name, offset) in self.cursors.lock().iter() {
            lags.get_or_create(&[("cursor", label(name))])
                .set((high_watermark - *offset).cast_signed());
        }
        registry.register("cursor_lag_entries", "How far it is below the high-water mark", lags);
        let lags = Family::<[(&str, String); 2], Gauge>::default();
        for (group, topic, lag) in self.groups.lock().iter() {
            lags.get_or_create(&[("group", label(group)), ("topic", label(topic))])
                .set(lag.cast_signed());
        }
        registry.register("group_lag_entries", "How far its offsets are below the marks", lags);
    }
}
