//! A replicated commit log: protocol, node and client.

pub mod protocol;
