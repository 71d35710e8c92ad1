//! Real nodes in this process, on loopback sockets and real disks.

#![cfg(feature = "net")]

mod appends;
mod cleaning;
mod harness;
mod limits;
mod members;
mod reads;
mod state_machine;
mod tls;
