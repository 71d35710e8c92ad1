//! `tidelog user`: keeps the file that `serve --users` reads.

use std::io::{BufRead, IsTerminal, Read};
use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;
use tidelog::Result;
use tidelog::kafka::users;

use crate::terminal::{print, table};

/// More than any password may have.
const MAX_LINE: u64 = 4096;

/// The commands about the users of Kafka's clients.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Add a user, or replace its password and rights; the password is read from standard input
    ///
    /// Without any right given, a user keeps those that it has, and a new one reads and writes every
    /// topic, and manages none. A PATTERN is a topic's name, or a prefix and *.
    Set {
        /// The file of users; it is made if there is none
        file: PathBuf,
        /// The name to log in with
        name: String,
        /// It may read these topics
        #[arg(long, value_name = "PATTERN")]
        read: Vec<String>,
        /// It may write these topics
        #[arg(long, value_name = "PATTERN")]
        write: Vec<String>,
        /// It may create, alter, trim and delete these topics
        #[arg(long, value_name = "PATTERN")]
        manage: Vec<String>,
        /// It may do all that with every topic
        #[arg(long, conflicts_with_all = ["read", "write", "manage"])]
        admin: bool,
    },
    /// Show every user's rights
    List {
        /// The file of users
        file: PathBuf,
        /// Print one JSON list
        #[arg(long)]
        json: bool,
    },
    /// Remove a user; connections that have logged in as it stay open
    Delete {
        /// The file of users
        file: PathBuf,
        /// The user's name
        name: String,
    },
}

fn password() -> Result<String> {
    if std::io::stdin().is_terminal() {
        return Ok(rpassword::prompt_password("Password: ")?);
    }
    let line = std::io::stdin().lock().take(MAX_LINE).lines().next().transpose()?;
    Ok(line.unwrap_or_default().trim_start_matches('\u{feff}').into())
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Set { file, name, read, write, manage, admin } => {
                let mut rights = Vec::from_iter(admin.then(|| "admin".to_owned()));
                for (kind, patterns) in [("read", read), ("write", write), ("manage", manage)] {
                    rights.extend(patterns.iter().map(|pattern| format!("{kind}:{pattern}")));
                }
                users::set(&file, &name, &password()?, &rights)
            }
            Self::List { file, json: true } => {
                let described = |(name, rights)| json!({ "name": name, "rights": rights });
                print(json!(Vec::from_iter(users::list(&file)?.into_iter().map(described))))
            }
            Self::List { file, json: false } => {
                let row = |(name, rights): (String, Vec<String>)| match rights.is_empty() {
                    true => [name, "read:* write:*".into()],
                    false => [name, rights.join(" ")],
                };
                print(
                    table(["NAME", "RIGHTS"], users::list(&file)?.into_iter().map(row)).trim_end(),
                )
            }
            Self::Delete { file, name } => users::delete(&file, &name),
        }
    }
}
