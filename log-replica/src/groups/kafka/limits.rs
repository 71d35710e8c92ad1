//! How much Kafka's clients can make the coordinator hold, and what they may touch.

use super::directory::Directory;
use super::messages::{Code, GroupError, Rights};
use crate::groups::coordinator::{Now, Round};
use crate::groups::group::Size;
use crate::groups::messages::{MAX_MEMBERS, MAX_MEMBERS_IN_ALL, check_name};

/// A member's ids, subscription, metadata and assignment together.
pub const MAX_MEMBER_BYTES: usize = 2 << 20;
/// The same for a whole group, whose leader gets all the metadata in one answer.
const MAX_GROUP_BYTES: usize = 32 << 20;
const MAX_BYTES_IN_ALL: usize = 256 << 20;
pub const MAX_TOPICS: usize = 1000;
pub const MAX_PROTOCOLS: usize = 32;

/// What a group is given of the coordinator, for one input.
pub struct Context<'a> {
    pub now: Now,
    pub directory: &'a Directory,
    /// By all groups together.
    pub used: Size,
    pub max_member_bytes: usize,
    /// Whether the group exists, or the cluster can take one more.
    pub has_room_for_group: bool,
    pub out: &'a mut Round,
}

pub fn check_limit(count: usize, limit: usize, whole: &str, what: &str) -> Result<(), GroupError> {
    match count <= limit {
        true => Ok(()),
        false => Err(Code::LimitReached.because(format!("{whole} has at most {limit} {what}"))),
    }
}

impl Context<'_> {
    /// Checks that a group with so many `members` can take another.
    pub fn check_new_member(&self, members: usize) -> Result<(), GroupError> {
        check_limit(members + 1, MAX_MEMBERS, "a group", "members")?;
        check_limit(self.used.members + 1, MAX_MEMBERS_IN_ALL, "a cluster", "members of groups")
    }

    /// Checks a member that would have `member` bytes, in a group that would grow by `more`.
    pub fn check_bytes(&self, member: usize, group: usize, more: usize) -> Result<(), GroupError> {
        let what = "bytes of members' metadata and assignments";
        check_limit(member, self.max_member_bytes, "a member", "bytes of metadata and assignment")?;
        if more == 0 {
            return Ok(());
        }
        check_limit(group + more, MAX_GROUP_BYTES, "a group", what)?;
        check_limit(self.used.member_bytes + more, MAX_BYTES_IN_ALL, "a cluster", what)
    }
}

pub fn check_group_name(name: &str) -> Result<(), GroupError> {
    check_name("group", name).map_err(|error| Code::InvalidGroupId.because(error.to_string()))
}

/// For the other names that a client chooses, which are shown to operators.
pub fn check_id(what: &str, name: &str) -> Result<(), GroupError> {
    check_name(what, name).map_err(|error| Code::InvalidRequest.because(error.to_string()))
}

/// `names` are those of the topics that a group uses. The error does not give them away.
pub fn require_rights<'a>(
    mut names: impl Iterator<Item = &'a str>,
    rights: Rights,
) -> Result<(), GroupError> {
    match names.all(rights) {
        true => Ok(()),
        false => Err(Code::GroupAuthorizationFailed
            .because("the group uses topics that this client may not read: use another group")),
    }
}
