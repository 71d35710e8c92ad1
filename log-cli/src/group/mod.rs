//! The commands that run and administer a group.

mod serve;
mod status;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use log_replica::blocking::Client;
use log_replica::{ClientOptions, Security};
use log_segment::{Error, ErrorKind, Result};

/// The commands that run and administer a group.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a node of a group
    Serve(Box<serve::Serve>),
    /// Show a group's leader and who is behind
    Status(status::Status),
    /// Change a group's members
    #[command(subcommand)]
    Member(Member),
    /// Make another member the leader
    TransferLeader {
        /// The group.
        #[command(flatten)]
        group: Group,
        /// The id of the new leader
        #[arg(long, value_name = "N")]
        to: u64,
    },
    /// Make a stopped node the only voter, after its group has lost its quorum for good
    Recover {
        /// The directory of the survivor with the longest log
        dir: PathBuf,
        /// Agree to lose whatever the group committed without this node
        #[arg(long)]
        accept_loss: bool,
    },
}

/// A change of members.
#[derive(Debug, Subcommand)]
pub enum Member {
    /// Add a member; it votes once it has caught up
    Add {
        /// The group.
        #[command(flatten)]
        group: Group,
        /// Its id, and where others reach it
        #[arg(value_name = "ID=ADDR", value_parser = placed)]
        member: (u64, String),
    },
    /// Give a member a new address
    Move {
        /// The group.
        #[command(flatten)]
        group: Group,
        /// Its id, and where others reach it from now on
        #[arg(value_name = "ID=ADDR", value_parser = placed)]
        member: (u64, String),
    },
    /// Remove a member; stop its process afterwards
    Remove {
        /// The group.
        #[command(flatten)]
        group: Group,
        /// Its id
        id: u64,
    },
}

fn placed(text: &str) -> Result<(u64, String), &'static str> {
    let parsed = text.split_once('=').and_then(|(id, at)| Some((id.parse().ok()?, at.to_owned())));
    parsed.ok_or("write ID=HOST:PORT, such as 4=127.0.0.1:7004")
}

/// The flags of everything that uses the network.
#[derive(Clone, Debug, Default, Args)]
pub struct TlsArgs {
    /// The certificate of the authority to trust (PEM)
    #[arg(long, env = "TIDELOG_TLS_CA", value_name = "FILE", help_heading = "Network")]
    tls_ca: Option<PathBuf>,
    /// Our certificate (PEM)
    #[arg(long, env = "TIDELOG_TLS_CERT", value_name = "FILE", help_heading = "Network")]
    tls_cert: Option<PathBuf>,
    /// Our private key (PEM)
    #[arg(long, env = "TIDELOG_TLS_KEY", value_name = "FILE", help_heading = "Network")]
    tls_key: Option<PathBuf>,
    /// Allow plain text beyond loopback
    #[arg(long, env = "TIDELOG_INSECURE", help_heading = "Network")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    insecure: bool,
}

impl TlsArgs {
    /// What these flags ask for.
    pub fn security(&self) -> Result<Security> {
        let Self { tls_ca, tls_cert, tls_key, insecure } = self.clone();
        Security::from_settings(tls_ca, tls_cert, tls_key, insecure)
    }
}

/// A group, and how to reach it.
#[derive(Debug, Args)]
pub struct Group {
    /// Its URL.
    #[arg(help = "The group, as tidelog://HOST:PORT[,HOST:PORT...]")]
    url: String,
    /// How long to keep trying
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    tls: TlsArgs,
}

impl Group {
    fn client(&self) -> Result<Client> {
        let options = ClientOptions::new().security(self.tls.security()?).timeout(self.timeout);
        Client::unconnected(&self.url, options)
    }
}

/// Carries out a command.
pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(serve) => serve.run(),
        Command::Status(status) => status.run(),
        Command::Member(Member::Add { group, member }) => {
            group.client()?.add_member(member.0, &member.1)
        }
        Command::Member(Member::Move { group, member }) => {
            group.client()?.move_member(member.0, &member.1)
        }
        Command::Member(Member::Remove { group, id }) => group.client()?.remove_member(id),
        Command::TransferLeader { group, to } => group.client()?.transfer_leader(to),
        Command::Recover { accept_loss: false, .. } => Err(Error::new(
            ErrorKind::InvalidInput,
            "recovering loses every entry that the group committed without this node: \
             bring a quorum back if you can, or else give --accept-loss",
        )),
        Command::Recover { dir, .. } => {
            log_replica::recover(dir).map(|recovery| eprintln!("{recovery}"))
        }
    }
}
