//! The arguments that name a log or a topic, and say how to reach it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use tidelog::cluster::blocking::Client;
use tidelog::cluster::{ClientOptions, Config, Url};
use tidelog::local::{self, Options};
use tidelog::{Compression, Log, Result, Topic};

use crate::cluster::TlsArgs;
use crate::terminal::invalid;

#[derive(Debug, Args)]
pub struct Target {
    /// A directory, tidelog://HOST:PORT[,HOST:PORT...][/TOPIC[/N]], or to read it a bucket's URL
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
    /// Only `append` has the flag.
    #[arg(skip)]
    pub compression: Option<Compression>,
}

fn as_url(target: &Path) -> Option<&str> {
    target.to_str().filter(|text| local::is_url(text))
}

/// What `target` names in a cluster, unless it is a directory.
pub fn cluster_url(target: &Path) -> Result<Option<Url>> {
    as_url(target).map(Url::parse).transpose()
}

/// Refuses the URL of a whole topic. `what` is the flag or command that cannot take one.
pub fn require_one_log(url: &str, what: &str) -> Result<()> {
    let parsed = Url::parse(url)?;
    let Url { topic: Some(topic), partition: None, .. } = &parsed else { return Ok(()) };
    Err(invalid(format!(
        "{what} needs one log, and {url:?} is a whole topic: name a partition, as {}/{topic}/N",
        parsed.cluster()
    )))
}

impl Target {
    pub fn is_cluster(&self) -> bool {
        as_url(&self.target).is_some()
    }

    pub fn is_default_log(&self) -> Result<bool> {
        Ok(cluster_url(&self.target)?.is_some_and(|url| url.topic.is_none()))
    }

    /// As [`require_one_log`].
    pub fn require_one_log(&self, what: &str) -> Result<()> {
        as_url(&self.target).map_or(Ok(()), |url| require_one_log(url, what))
    }

    /// The number of the partition, if this names one.
    pub fn partition(&self) -> Result<Option<u32>> {
        Ok(cluster_url(&self.target)?.and_then(|url| url.partition))
    }

    /// The topic, if this names a whole one.
    pub fn open_topic(&self) -> Result<Option<Topic>> {
        let Some(url) = cluster_url(&self.target)? else { return Ok(None) };
        let Url { topic: Some(name), partition: None, .. } = &url else { return Ok(None) };
        Client::connect(&url.cluster(), self.access.client()?)?.topic(name).map(Some)
    }

    /// The cluster and the topic's name. `what` is the flag that needs a whole topic.
    pub fn connect_to_topic(&self, what: &str) -> Result<(Client, String)> {
        match cluster_url(&self.target)? {
            Some(ref url @ Url { topic: Some(ref name), partition: None, .. }) => {
                Ok((Client::connect(&url.cluster(), self.access.client()?)?, name.clone()))
            }
            _ => Err(invalid(format!(
                "{what} needs a whole topic, as tidelog://HOST:PORT/TOPIC: for one log, use --cursor"
            ))),
        }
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
        let Some(url) = as_url(target) else { return options.open(target) };
        require_one_log(url, "this")?;
        options.cluster(self.client()?).open(target)
    }

    pub fn client(&self) -> Result<ClientOptions> {
        let client = ClientOptions::new().security(self.tls.security()?).stop_on_error(true);
        let client = self.compression.into_iter().fold(client, ClientOptions::compression);
        Ok(self.timeout.into_iter().fold(client, ClientOptions::timeout))
    }

    pub fn local(&self, options: Options) -> Options {
        let options = self.compression.into_iter().fold(options, Options::compression);
        options.lock_timeout(self.timeout.unwrap_or_default())
    }
}

/// A mistyped URL must not become a directory full of entries that nobody replicates.
pub fn directory(target: &Path) -> Result<&Path> {
    local::check_directory(target).map(|()| target)
}
