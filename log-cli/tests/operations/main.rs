//! What operators do to a cluster of real processes on an ordinary day, and what it must survive:
//! slow links and disks, stalled clients, wrong settings, new addresses and hasty scripts.
//!
//! `TIDELOG_UNDER_TEST` names another build of the command to try these on.

#![cfg(target_os = "linux")]

mod addresses;
mod bucket;
mod cleaning;
mod cluster;
mod crowds;
mod groups;
mod health;
mod slowness;
mod topics;
