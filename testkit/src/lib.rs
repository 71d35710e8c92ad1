//! Real processes, proxies and certificates for tidelog's tests and its chaos run.
//!
//! Everything here listens on loopback only, and panics where a test should fail.

mod authority;
mod damage;
mod etcd;
mod group;
mod network;
mod process;
mod wait;

pub use authority::{Authority, Files};
pub use damage::{flip_byte, segment_files};
pub use etcd::Etcd;
pub use group::Group;
pub use network::{Proxy, free_address};
pub use process::Process;
pub use rustix::process::Signal;
pub use wait::{PATIENCE, wait_for, wait_until};
