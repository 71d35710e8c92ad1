//! Clusters in the simulator: scripted through known ways of losing data, and at random.
//!
//! Every checker runs after every step of every test, besides what the test itself asserts.

mod cleaning;
mod commits;
mod damage;
mod elections;
mod forming;
mod groups;
mod members;
mod random;
mod script;
mod topics;
