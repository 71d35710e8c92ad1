//! The `tidelog` command, as a function, so that the Python package can ship it too.

mod append;
mod cat;
mod command;
mod group;
mod json;
mod lines;
mod maintain;
mod stat;
mod target;
mod terminal;

pub use command::run;
