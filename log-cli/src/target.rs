//! The arguments that name a log, and say how to reach it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use tidelog::cluster::{ClientOptions, Config};
use tidelog::local::{self, Options};
use tidelog::{Log, Result};

use crate::cluster::TlsArgs;

#[derive(Debug, Args)]
pub struct Target {
    /// A directory, or tidelog://HOST:PORT[,HOST:PORT...]
    target: PathBuf,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Debug, Args)]
pub struct Access {
    /// How long to wait for a cluster [default: 30s] or for another writer's lock [default: 0s]
    #[arg(long, value_name = "TIME", value_parser = Config::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    tls: TlsArgs,
}

fn is_url(target: &Path) -> bool {
    target.to_str().is_some_and(local::is_url)
}

impl Target {
    pub fn is_cluster(&self) -> bool {
        is_url(&self.target)
    }

    /// `options` apply if it is a directory.
    pub fn open(&self, options: Options) -> Result<Log> {
        self.access.open(&self.target, options)
    }

    pub fn open_to_read(&self) -> Result<Log> {
        self.open(Options::new().read_only(true))
    }
}

impl Access {
    pub fn open(&self, target: &Path, options: Options) -> Result<Log> {
        let options = tidelog::Options::new().local(self.local(options));
        // TLS settings that are incomplete must not stop a command on a directory.
        if !is_url(target) {
            return options.open(target);
        }
        let client = ClientOptions::new().security(self.tls.security()?).stop_on_error(true);
        options.cluster(self.timeout.into_iter().fold(client, ClientOptions::timeout)).open(target)
    }

    pub fn local(&self, options: Options) -> Options {
        options.lock_timeout(self.timeout.unwrap_or_default())
    }
}

/// A mistyped URL must not become a directory full of entries that nobody replicates.
pub fn directory(target: &Path) -> Result<&Path> {
    local::check_directory(target).map(|()| target)
}
