//! The file that says whose directory this is and what it has promised.
//!
//! It holds the last record that mattered to this node. That record's epoch is the fence: the node
//! follows no older one. The file is overwritten in place, so a full disk cannot stop an election.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use log_core::{Epoch, Offset};
use log_segment::disk::Disk;
use log_segment::{Error, ErrorKind, Register};
use serde::{Deserialize, Serialize};

use super::record::{ClusterId, Identity, NodeId, VersionedRecord};

pub(super) const NAME: &str = "node";
/// It stands for the whole directory, and is read before anything else in it is opened.
const FORMAT: u8 = 1;
/// Room for a record with the most members and the longest addresses.
const CAPACITY: usize = 6 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct NodeState {
    pub id: NodeId,
    pub identity: Identity,
    pub versioned: Option<VersionedRecord>,
    pub former: Option<Former>,
}

/// The cluster that this directory left in a forced recovery.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Former {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    pub tombstones_below: Offset,
}

pub(super) struct NodeFile {
    register: Register,
    path: PathBuf,
}

impl NodeFile {
    pub fn open(disk: Arc<dyn Disk>, dir: &Path) -> Result<Self, Error> {
        let path = dir.join(NAME);
        Ok(Self { register: Register::open(disk, &path, CAPACITY)?, path })
    }

    pub fn read(&self) -> Result<Option<NodeState>, Error> {
        let Some(bytes) = self.register.read()? else { return Ok(None) };
        match bytes.split_first().map(|(&format, rest)| (format, postcard::take_from_bytes(rest))) {
            Some((FORMAT, Ok((state, [])))) => Ok(Some(state)),
            Some((format, _)) if format > FORMAT => {
                let message = format!(
                    "{:?} has format {format}, and this release reads format {FORMAT}: \
                     upgrade this node",
                    self.path
                );
                Err(Error::new(ErrorKind::Unsupported, message))
            }
            _ => Err(Error::new(ErrorKind::Damaged, format!("{:?} is no node's file", self.path))),
        }
    }

    pub fn write(&self, state: &NodeState) -> Result<(), Error> {
        let bytes = postcard::to_extend(state, vec![FORMAT]).expect("the state always encodes");
        self.register.write(&bytes)
    }
}
