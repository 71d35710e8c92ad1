//! Kafka's protocol, request by request, against nodes in this process.

mod admin;
mod batches;
mod failover;
mod fetching;
mod groups;
mod harness;
mod logins;
mod producing;
mod refusals;
