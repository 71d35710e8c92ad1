//! The `tidelog` command, as a function, so that the Python package can ship it too.

mod append;
mod cat;
mod cluster;
mod command;
mod cursor;
mod hold;
mod json;
mod lines;
mod maintain;
mod moment;
mod stat;
mod target;
mod terminal;
mod trim;

pub use command::run;
#[doc(hidden)]
pub use moment::parse_timestamp;
