//! Lets Kafka's clients use a tidelog cluster: they change the address, and nothing else.
//!
//! ```
//! use log_replica::{Config, blocking::Node};
//!
//! # let dir = tempfile::tempdir()?;
//! let config = Config::new(dir.path()).listen("127.0.0.1:0").kafka("127.0.0.1:0");
//! let node = Node::serve(log_kafka::enable(config))?;
//! println!("bootstrap.servers={}", node.kafka_address().unwrap());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate translates. It stores and decides nothing: a record that a Kafka client produces is an
//! ordinary entry, and the reverse.

mod admin;
mod apis;
mod call;
mod cluster;
mod code;
mod connection;
mod fetch;
mod frontend;
mod fuzz;
mod groups;
mod login;
mod messages;
mod offsets;
mod produce;
mod record_batch;
mod settings;
mod unconfirmed;
#[doc(hidden)]
pub mod users;
mod wire;

pub use frontend::enable;
#[doc(hidden)]
pub use fuzz::{fuzz_record_batch, fuzz_request};
