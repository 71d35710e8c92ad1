//! Publishing a log to a bucket, and reading it there. O1 and the like name failure scenarios.

mod cluster;
mod faults;
mod faulty;
mod fixture;
mod frozen;
mod local;
mod publishing;
mod stores;
mod topics;
