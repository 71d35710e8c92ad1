//! Real nodes in this process, on loopback sockets and real disks.

#![cfg(feature = "net")]

mod appends;
mod cleaning;
mod frozen;
mod harness;
mod limits;
mod members;
mod reads;
mod refusals;
mod restarts;
mod shelf;
mod state_machine;
mod tls;
mod topics;
mod wire;
