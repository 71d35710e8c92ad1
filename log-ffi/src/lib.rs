//! tidelog for C and C++. `include/tidelog.h` is generated from these modules, so their doc
//! comments are written for C programmers.
//!
//! Handles cross the boundary as `Option<&T>` and `Option<Box<T>>`, which have the layout of a
//! pointer. Raw memory is read only in `pointer`, and panics are caught only in `status`.

#![allow(unsafe_code, reason = "every function here is exported to C")]
#![allow(non_camel_case_types, reason = "types have the names that C sees")]

mod append;
mod batch;
#[cfg(feature = "replication")]
mod buffer;
mod checkpoint;
mod completion;
#[cfg(feature = "replication")]
mod config;
#[cfg(feature = "replication")]
mod consumer;
mod cursor;
mod entry;
#[cfg(feature = "replication")]
mod environment;
#[cfg(feature = "replication")]
mod groups;
mod log;
mod logger;
#[cfg(feature = "replication")]
mod node;
mod options;
mod pointer;
mod reader;
#[cfg(feature = "replication")]
mod rows;
#[cfg(feature = "replication")]
mod state_machine;
mod status;
#[cfg(feature = "replication")]
mod topic;
#[cfg(feature = "replication")]
mod topic_description;
#[cfg(feature = "replication")]
mod topic_reader;
#[cfg(feature = "replication")]
mod topics;
mod upkeep;
mod version;
