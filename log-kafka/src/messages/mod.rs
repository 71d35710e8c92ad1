//! The messages, in the versions that [`crate::apis`] lists.

mod admin;
mod cluster;
mod group_admin;
mod group_offsets;
mod groups;
mod records;

pub(crate) use self::admin::*;
pub(crate) use self::cluster::*;
pub(crate) use self::group_admin::*;
pub(crate) use self::group_offsets::*;
pub(crate) use self::groups::*;
pub(crate) use self::records::*;
