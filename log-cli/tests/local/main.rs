//! The command on a directory, as a user runs it.

mod appending;
mod completions;
mod cursors;
mod manual;
mod reading;
mod selecting;
mod shell;
mod upkeep;
