//! A cluster as the source of a backup or a repair.

use std::sync::Arc;

use bytes::Bytes;
use log_core::Offset;
use log_segment::{Result, Source, Summary};

use super::Client;
use super::deadline::Deadline;
use crate::api::{CHUNK_BYTES, ClientRequest, Response, unexpected};

fn capped(max_bytes: usize) -> u32 {
    max_bytes.min(CHUNK_BYTES as usize) as u32
}

impl Client {
    /// Blocks. Stays with the replica that described the log, since checkpoints differ by replica.
    fn copy(&self, request: ClientRequest) -> Result<Bytes> {
        let (limit, source) = (self.timeout, Arc::clone(&self.log.source));
        let call = self.spawn(|route| async move {
            let mut affinity = match request {
                ClientRequest::Describe => route.freshest().await,
                _ => source.lock().clone(),
            };
            let response = route.call_replica(&mut affinity, &request, &Deadline::new(limit)).await;
            *source.lock() = affinity;
            response
        });
        match call.wait()? {
            Response::Bytes(bytes) => Ok(bytes),
            Response::Chunk(chunk) => Ok(chunk.batches),
            _ => Err(unexpected()),
        }
    }
}

impl Source for crate::blocking::Client {
    fn describe(&self) -> Result<Summary> {
        Summary::from_bytes(&self.as_async().copy(ClientRequest::Describe)?)
    }

    fn read_for_repair(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        self.as_async().copy(ClientRequest::ReadForRepair { from, max_bytes: capped(max_bytes) })
    }

    fn read_batches(&self, from: Offset, max_bytes: usize) -> Result<Bytes> {
        let (max_bytes, mark) = (capped(max_bytes), from + 1);
        self.as_async().copy(ClientRequest::Read { from: Some(from), max_bytes, mark })
    }

    fn read_checkpoint(&self, offset: Offset, position: u64, max_bytes: usize) -> Result<Bytes> {
        let max_bytes = capped(max_bytes);
        self.as_async().copy(ClientRequest::ReadCheckpoint { offset, position, max_bytes })
    }
}
