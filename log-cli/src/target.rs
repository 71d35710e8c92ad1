//! A log in a directory or behind a URL, so that each command is written once.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use log_replica::blocking::Client;
use log_replica::{ClientOptions, Config};
use log_segment::{Log, Options, Result, Source};

use crate::group::TlsArgs;

#[derive(Debug, Args)]
pub struct Target {
    /// A directory, or tidelog://HOST:PORT[,HOST:PORT...]
    target: PathBuf,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Debug, Args)]
pub struct Access {
    /// How long to wait for a group [default: 30s] or for another writer's lock [default: 0s]
    #[arg(long, value_name = "TIME", value_parser = Config::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    tls: TlsArgs,
}

#[derive(Clone)]
pub enum Opened {
    Local(Log),
    Group(Client),
}

/// Calls the method of the same name on a log or a client, or on what they give out.
macro_rules! either {
    ($value:expr, $type:ident, $name:ident => $call:expr) => {
        match $value {
            $type::Local($name) => $call,
            $type::Group($name) => $call,
        }
    };
}
pub(crate) use either;

fn url(target: &Path) -> Option<&str> {
    target.to_str().filter(|text| log_segment::is_url(text))
}

impl Target {
    pub fn is_group(&self) -> bool {
        url(&self.target).is_some()
    }

    /// `options` apply if it is a directory.
    pub fn open(&self, options: Options) -> Result<Opened> {
        self.access.open(&self.target, options)
    }

    pub fn open_to_read(&self) -> Result<Opened> {
        self.open(Options::new().read_only(true))
    }
}

impl Access {
    pub fn open(&self, target: &Path, options: Options) -> Result<Opened> {
        let Some(url) = url(target) else {
            return self.local(options).open(directory(target)?).map(Opened::Local);
        };
        let client = ClientOptions::new().security(self.tls.security()?).stop_on_error(true);
        let client = self.timeout.into_iter().fold(client, ClientOptions::timeout);
        Client::connect(url, client).map(Opened::Group)
    }

    pub fn local(&self, options: Options) -> Options {
        options.lock_timeout(self.timeout.unwrap_or_default())
    }
}

/// A mistyped URL must not become a directory full of entries that nobody replicates.
pub fn directory(target: &Path) -> Result<&Path> {
    log_segment::check_directory(target).map(|()| target)
}

impl Opened {
    pub fn source(&self) -> &dyn Source {
        either!(self, Opened, log => log)
    }
}
