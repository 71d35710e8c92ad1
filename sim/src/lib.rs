//! A deterministic simulator for tidelog clusters.
//!
//! It runs the real protocol on the real store, over a simulated disk, network, clock and
//! coordinator, and checks every guarantee after every step. A violation is a panic that names the
//! guarantee. [`run_seed`] plays one random history, which its seed fixes entirely; a test can also
//! script a [`World`] step by step.

mod app;
mod chaos;
mod check;
mod clients;
mod controls;
mod coordinator;
mod faults;
pub mod groups;
mod ledger;
mod machine;
mod network;
mod setup;
mod tally;
pub mod topics;
mod world;

pub use chaos::{BUGS, Run, Violation, run_seed};
pub use ledger::{BatchId, Item};
pub use setup::Setup;
pub use tally::Tally;
pub use world::{Answer, World};
