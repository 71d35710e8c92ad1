//! The tidelog command.
