//! The messages, in the versions that [`crate::apis`] lists.

mod admin;
mod cluster;
mod records;

pub(crate) use self::admin::*;
pub(crate) use self::cluster::*;
pub(crate) use self::records::*;
