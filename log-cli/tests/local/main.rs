//! The command on a directory, as a user runs it.

mod appending;
mod manual;
mod reading;
mod shell;
mod upkeep;
