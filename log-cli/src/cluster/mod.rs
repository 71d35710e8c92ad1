//! The commands that run and administer a cluster.

mod group;
mod recover;
mod restore;
mod serve;
mod status;
mod topic;
mod user;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use tidelog::Result;
use tidelog::cluster::blocking::Client;
use tidelog::cluster::{ClientOptions, Config, Security, Url};

use crate::target::require_one_log;
use crate::terminal::{invalid, say};

/// The commands that run and administer a cluster.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a node of a cluster
    Serve(Box<serve::Serve>),
    /// Show a cluster's leader and who is behind
    Status(status::Status),
    /// Create, list, show, alter and delete a cluster's topics
    #[command(subcommand)]
    Topic(topic::Command),
    /// List, show, reset and delete a cluster's consumer groups
    #[command(subcommand)]
    Group(group::Command),
    /// Keep the file of users that Kafka's clients log in as
    #[command(subcommand)]
    User(user::Command),
    /// Change a cluster's members
    #[command(subcommand)]
    Member(Member),
    /// Make another member the leader
    TransferLeader {
        /// The cluster.
        #[command(flatten)]
        cluster: Cluster,
        /// The id of the new leader
        #[arg(long, value_name = "N")]
        to: u64,
    },
    /// Restart a cluster, or partitions, from what is left after a quorum is lost for good
    Recover(recover::Recover),
    /// Bring the topics in a bucket back into a new cluster
    Restore(restore::Restore),
}

/// A change of members.
#[derive(Debug, Subcommand)]
pub enum Member {
    /// Add a member; it votes once it has caught up
    Add {
        /// The cluster.
        #[command(flatten)]
        cluster: Cluster,
        /// Its id, and where others reach it
        #[arg(value_name = "ID=ADDR", value_parser = placed)]
        member: (u64, String),
        /// It holds partitions, but neither the default log nor a vote in the coordinator
        #[arg(long)]
        topics_only: bool,
    },
    /// Give a member a new address
    Move {
        /// The cluster.
        #[command(flatten)]
        cluster: Cluster,
        /// Its id, and where others reach it from now on
        #[arg(value_name = "ID=ADDR", value_parser = placed)]
        member: (u64, String),
    },
    /// Remove a member, after moving its partitions to the others; stop its process afterwards
    Remove {
        /// The cluster.
        #[command(flatten)]
        cluster: Cluster,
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
    /// The certificate of the authority to trust (PEM) [env: TIDELOG_TLS_CA]
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    tls_ca: Option<PathBuf>,
    /// Our certificate (PEM) [env: TIDELOG_TLS_CERT]
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    tls_cert: Option<PathBuf>,
    /// Our private key (PEM) [env: TIDELOG_TLS_KEY]
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    tls_key: Option<PathBuf>,
    /// Allow plain text beyond loopback
    #[arg(long, env = "TIDELOG_INSECURE", help_heading = "Network")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    insecure: bool,
}

impl TlsArgs {
    /// What the environment gives. It is kept apart from the flags, since a node's file lies between
    /// them: an operator's own certificate must not replace that of a node which they start.
    fn environment() -> Self {
        let [tls_ca, tls_cert, tls_key] = ["TIDELOG_TLS_CA", "TIDELOG_TLS_CERT", "TIDELOG_TLS_KEY"]
            .map(|name| std::env::var_os(name).filter(|file| !file.is_empty()).map(PathBuf::from));
        Self { tls_ca, tls_cert, tls_key, insecure: false }
    }

    /// What these flags ask for, or else the environment.
    pub fn security(&self) -> Result<Security> {
        let (flags, or) = (self.clone(), Self::environment());
        let (ca, cert) = (flags.tls_ca.or(or.tls_ca), flags.tls_cert.or(or.tls_cert));
        Security::from_settings(ca, cert, flags.tls_key.or(or.tls_key), flags.insecure)
    }

    /// Sets those of a node's settings that are given here.
    fn configure(&self, config: &mut Config) -> Result<()> {
        let files = [&self.tls_ca, &self.tls_cert, &self.tls_key];
        for (name, file) in ["tls-ca", "tls-cert", "tls-key"].into_iter().zip(files) {
            let Some(file) = file else { continue };
            config.set(
                name,
                file.to_str().ok_or_else(|| invalid(format!("{file:?} is not UTF-8")))?,
            )?;
        }
        if self.insecure { config.set("insecure", "true") } else { Ok(()) }
    }
}

/// A cluster, and how to reach it.
#[derive(Debug, Args)]
pub struct Cluster {
    /// Its URL.
    #[arg(help = "The cluster, as tidelog://HOST:PORT[,HOST:PORT...]")]
    url: String,
    /// How long to keep trying
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = Config::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    tls: TlsArgs,
}

impl Cluster {
    /// For what concerns the whole cluster.
    fn client(&self) -> Result<Client> {
        let url = Url::parse(&self.url)?;
        if url.topic.is_some() {
            let (given, cluster) = (&self.url, url.cluster());
            return Err(invalid(format!(
                "{given:?} names a topic, and this needs the cluster: give {cluster}"
            )));
        }
        self.log()
    }

    /// For what concerns the default log, or the partition that the URL names.
    fn log(&self) -> Result<Client> {
        require_one_log(&self.url, "this")?;
        let options = ClientOptions::new().security(self.tls.security()?).timeout(self.timeout);
        Client::unconnected(&self.url, options)
    }
}

/// Carries out a command.
pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(serve) => serve.run(),
        Command::Status(status) => status.run(),
        Command::Topic(command) => command.run(),
        Command::Group(command) => command.run(),
        Command::User(command) => command.run(),
        Command::Member(Member::Add { cluster, member: (id, address), topics_only }) => {
            match topics_only {
                true => cluster.client()?.add_topics_only_member(id, &address)?,
                false => cluster.client()?.add_member(id, &address)?,
            }
            say(format_args!("added node {id}: start it at {address}, unless it runs"));
            Ok(())
        }
        Command::Member(Member::Move { cluster, member: (id, address) }) => {
            cluster.client()?.move_member(id, &address)?;
            say(format_args!("moved node {id}: start it at {address}, unless it runs"));
            Ok(())
        }
        Command::Member(Member::Remove { cluster, id }) => {
            cluster.client()?.remove_member(id)?;
            say(format_args!("removed node {id}: stop it, if it runs"));
            Ok(())
        }
        Command::TransferLeader { cluster, to } => cluster.log()?.transfer_leader(to),
        Command::Recover(recover) => recover.run(),
        Command::Restore(restore) => restore.run(),
    }
}
