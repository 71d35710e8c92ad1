//! Plugs this crate into a node.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use log_replica::gateway::{Door, Frontend, Rights, Socket};
use log_replica::{Config, Result};

use crate::connection;

/// Lets the node of this config speak Kafka's protocol. It does so only if it is given an address
/// for that, by [`Config::kafka`] or the setting `kafka`.
pub fn enable(config: Config) -> Config {
    config.kafka_frontend(open)
}

struct Kafka;

fn open(_users: Option<&Path>) -> Result<Arc<dyn Frontend>> {
    Ok(Arc::new(Kafka))
}

impl Frontend for Kafka {
    fn log_in<'a>(&'a self, _: &'a mut Socket, _: IpAddr) -> BoxFuture<'a, io::Result<Rights>> {
        Box::pin(async { Err(io::Error::other("this node takes no passwords")) })
    }

    fn serve(&self, socket: Socket, door: Door) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(connection::serve(socket, door))
    }
}
