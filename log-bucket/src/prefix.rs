//! A cluster's place in a bucket: one object that says whose it is, and a place for each partition.

use std::sync::Arc;

use bytes::Bytes;
use log_core::Offset;
use log_segment::bucket::{Prefix, Tier};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{Damage, Error, Result};

use crate::Bucket;
use crate::catalog::{seal, unseal};
use crate::place::Place;

/// No topic can have this name.
const NAME: &str = "__cluster";
const MAGIC: &[u8; 8] = b"TIDECLUS";
const NONCE_BYTES: usize = 8;

impl Prefix for Bucket {
    fn url(&self) -> String {
        self.to_string()
    }

    fn partition(&self, topic: &str, index: u32) -> Result<(String, Arc<dyn Tier>)> {
        let bucket = self.below(topic)?.below(&index.to_string())?;
        Ok((bucket.to_string(), Arc::new(Place::new(bucket))))
    }

    fn read(&self) -> Result<Option<(Bytes, String)>> {
        let Some((bytes, version)) = self.objects().get(&self.key(NAME))? else { return Ok(None) };
        let body =
            unseal(&bytes, MAGIC).and_then(|body| body.get(NONCE_BYTES..)).ok_or_else(|| {
                let cause = "it is no list of topics, or fails its checksum";
                Error::damaged(Damage::new(self.url_of(NAME), Offset(0)..Offset(0), cause))
            })?;
        Ok(Some((bytes.slice_ref(body), version)))
    }

    fn write(&self, bytes: &[u8], version: Option<&String>) -> Result<bool> {
        self.check_conditions()?;
        let sealed = seal([MAGIC, &OsDisk.random().to_le_bytes(), bytes].concat());
        Ok(self.put_unique(NAME, sealed, version)?.is_some())
    }
}
