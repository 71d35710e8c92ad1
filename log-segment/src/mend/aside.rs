//! Keeps the original bytes of a file in which a repair gives something up.

use std::path::PathBuf;

use super::FETCH_BYTES;
use crate::Result;
use crate::dir::Dir;
use crate::disk::Access;

/// Copies a file, durably, to a name that the store never touches. What cannot be read becomes
/// zeros. `None` if it is missing.
pub(super) fn copy_aside(dir: &Dir, name: &str) -> Result<Option<PathBuf>> {
    let Some(original) = dir.open(name, Access::Read)? else { return Ok(None) };
    let taken = dir.list()?;
    let mut names = (1..).map(|number| format!("{name}.damaged-{number}"));
    let copy = dir.create(&names.find(|name| !taken.contains(name)).unwrap_or_default())?;
    for position in (0..original.size()?).step_by(FETCH_BYTES) {
        let length = (original.size()? - position).min(FETCH_BYTES as u64);
        copy.write(position, &original.read_past_errors(position, length as usize)?.0)?;
    }
    copy.sync()?;
    dir.sync()?;
    Ok(Some(copy.path))
}
