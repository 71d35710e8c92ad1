//! Real processes, proxies and certificates for tidelog's tests and its chaos run.
//!
//! Everything here listens on loopback only, and panics where a test should fail.

mod authority;
mod cluster;
mod damage;
mod etcd;
mod network;
mod process;
mod s3;
pub mod usage;
mod wait;

pub use authority::{Authority, Files};
pub use cluster::Cluster;
/// The name that the first release gave to [`Cluster`].
pub use cluster::Cluster as Group;
pub use damage::{flip_byte, segment_files};
pub use etcd::Etcd;
pub use network::{Proxy, free_address};
pub use process::Process;
pub use rustix::process::Signal;
pub use s3::S3Server;
pub use wait::{PATIENCE, wait_for, wait_until};
