//! Publishing a log to a bucket, and reading it there. O1 and the like name failure scenarios.

mod faults;
mod faulty;
mod fixture;
mod frozen;
mod publishing;
mod stores;
