//! The file of the users that Kafka's clients log in as. Unstable: for the `tidelog` command.
//!
//! A line is a name, then rights, then salted passwords, with spaces between. A right is `admin`, or
//! `read:`, `write:` or `manage:` and a pattern. A line that starts with `#` is a comment.

#![allow(missing_docs, reason = "it is hidden")]

mod secret;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use log_replica::gateway::{Rights, Use, check_name};
use log_replica::{Error, ErrorKind, Result};

use self::secret::SALT_BYTES;
pub(crate) use self::secret::{Hash, Secret};

const USES: [(&str, Use); 3] =
    [("read", Use::Read), ("write", Use::Write), ("manage", Use::Manage)];
const MAX_PASSWORD: usize = 1024;

#[derive(Clone)]
pub(crate) struct User {
    pub rights: Rights,
    pub secrets: Vec<Secret>,
}

pub(crate) type Users = BTreeMap<String, User>;

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn unusable(file: &Path, cause: impl std::fmt::Display) -> Error {
    invalid(format!("cannot use the file of users {file:?}: {cause}"))
}

/// SCRAM would have to escape `,` and `=`, and clients differ in that.
fn check_user(name: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b",=#".contains(&byte);
    match (1..=255).contains(&name.len()) && name.bytes().all(is_allowed) {
        true => Ok(()),
        false => {
            Err("a name is 1 to 255 letters, digits and signs of ASCII, but not , = or #".into())
        }
    }
}

/// Adds one right. A refusal does not show the word, which may be a password.
fn grant(rights: &mut Rights, word: &str) -> Result<(), String> {
    let (kind, pattern) = word.split_once(':').unwrap_or_default();
    match USES.iter().find(|(name, _)| name.eq_ignore_ascii_case(kind)) {
        Some(&(_, wanted)) => {
            let name = pattern.strip_suffix('*').map_or(pattern.into(), |it| format!("{it}x"));
            check_name(&name).map_err(|_| "a pattern is a topic's name, or a prefix and *")?;
            rights.grants.push((wanted, pattern.into()));
        }
        None if word.eq_ignore_ascii_case("admin") => rights.is_admin = true,
        None => {
            return Err(
                "a word is neither a right nor a salted password: use `tidelog user set`".into()
            );
        }
    }
    match rights.is_admin && !rights.grants.is_empty() {
        true => Err("admin covers every topic: give either that or rights by topic".into()),
        false => Ok(()),
    }
}

/// The words of a line, unless it is empty or a comment.
fn words(line: &str) -> Option<(&str, impl Iterator<Item = &str>)> {
    let mut words = line.trim_start_matches('\u{feff}').split_whitespace();
    Some((words.next().filter(|name| !name.starts_with('#'))?, words))
}

pub(crate) fn parse(text: &str) -> Result<Users, String> {
    let mut users = Users::new();
    for (number, line) in (1..).zip(text.lines()) {
        let Some((name, words)) = words(line) else { continue };
        let add = || {
            check_user(name)?;
            let mut user = User { rights: Rights::default(), secrets: Vec::new() };
            for word in words {
                match Secret::parse(word) {
                    Some(secret) => user.secrets.push(secret),
                    None => grant(&mut user.rights, word)?,
                }
            }
            if user.secrets.is_empty() {
                return Err("it has no password: use `tidelog user set`".to_owned());
            }
            users
                .insert(name.into(), user)
                .map_or(Ok(()), |_| Err(format!("{name} is listed twice")))
        };
        add().map_err(|cause| format!("line {number}: {cause}"))?;
    }
    Ok(users)
}

pub(crate) fn read(file: &Path) -> Result<Users> {
    let text = std::fs::read_to_string(file).map_err(|cause| unusable(file, cause))?;
    parse(&text).map_err(|cause| unusable(file, cause))
}

/// Each user's name and rights, in the words of the file.
pub fn list(file: &Path) -> Result<Vec<(String, Vec<String>)>> {
    let word = |(wanted, pattern): &(Use, String)| {
        USES.iter().find(|it| it.1 == *wanted).map(|(name, _)| format!("{name}:{pattern}"))
    };
    let describe = |(name, User { rights, .. }): (String, User)| {
        let admin = rights.is_admin.then(|| "admin".to_owned());
        (name, admin.into_iter().chain(rights.grants.iter().filter_map(word)).collect())
    };
    Ok(read(file)?.into_iter().map(describe).collect())
}

/// Adds a user, or replaces its password, and its rights if any are given. It makes the file if
/// there is none.
pub fn set(file: &Path, name: &str, password: &str, rights: &[String]) -> Result<()> {
    check_user(name).map_err(invalid)?;
    let mut checked = Rights::default();
    rights.iter().try_for_each(|word| grant(&mut checked, word)).map_err(invalid)?;
    // Some clients normalise a password and others do not, so it must be the same both ways.
    let is_normal = stringprep::saslprep(password).is_ok_and(|normal| normal == password);
    if !is_normal || !(1..=MAX_PASSWORD).contains(&password.len()) {
        return Err(invalid(format!(
            "a password is 1 to {MAX_PASSWORD} bytes, with no control characters and none that \
             Unicode's normal form KC would change"
        )));
    }
    let mut secrets = Vec::new();
    for hash in Hash::ALL {
        let salt = random::<SALT_BYTES>()?;
        secrets.push(Secret::new(hash, password.as_bytes(), &salt).to_string());
    }
    edit(file, name, |old| {
        let rights = if rights.is_empty() { old } else { rights };
        Some([&[name.to_owned()], rights, &secrets].concat().join(" "))
    })
}

pub fn delete(file: &Path, name: &str) -> Result<()> {
    match read(file)?.contains_key(name) {
        true => edit(file, name, |_| None),
        false => Err(invalid(format!("{file:?} has no user {name:?}"))),
    }
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::getrandom(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Io, cause))
        .map(|()| bytes)
}

/// Replaces one user's line, and keeps the others, the comments, the owner and the mode. A node
/// that reads meanwhile sees the whole of the old file or of the new. `new` is given the old rights.
fn edit(given: &Path, name: &str, new: impl FnOnce(&[String]) -> Option<String>) -> Result<()> {
    let replace = || {
        let file = given.canonicalize().or_else(|_| std::path::absolute(given))?;
        let folder = file.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let lock = File::open(folder)?;
        lock.lock()?;
        let (mut out, mut text) = (tempfile::NamedTempFile::new_in(folder)?, String::new());
        if file.try_exists()? {
            let old = file.metadata()?;
            fchown(out.as_file(), Some(old.uid()), Some(old.gid()))?;
            out.as_file().set_permissions(old.permissions())?;
            text = std::fs::read_to_string(&file)?;
        }
        let is_users = |line| words(line).is_some_and(|(first, _)| first == name);
        let old = text.lines().filter_map(words).find(|(first, _)| *first == name);
        let rights = old.into_iter().flat_map(|it| it.1).filter(|it| Secret::parse(it).is_none());
        let mut new = new(&Vec::from_iter(rights.map(String::from)));
        let kept = text
            .lines()
            .filter_map(|line| if is_users(line) { new.take() } else { Some(line.into()) });
        let mut lines = Vec::from_iter(kept);
        lines.extend(new.take());
        let text = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
        parse(&text).map_err(io::Error::other)?;
        out.write_all(text.as_bytes())?;
        out.as_file().sync_all()?;
        out.persist(&file)?;
        lock.sync_all()
    };
    replace().map_err(|cause: io::Error| unusable(given, cause))
}
