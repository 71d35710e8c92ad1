//! Plugs this crate into a node.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use log_replica::gateway::{Door, Frontend, Rights, Socket};
use log_replica::{Config, Result};
use tokio::sync::Semaphore;

use crate::connection;
use crate::login::Logins;

/// Lets the node of this config speak Kafka's protocol. It does so only if it is given an address
/// for that, by [`Config::kafka`] or the setting `kafka`.
pub fn enable(config: Config) -> Config {
    config.kafka_frontend(open)
}

/// How many large answers may exist on a node before the budget counts them.
const BULKY_ANSWERS: usize = 8;

struct Kafka {
    bulky: Semaphore,
    logins: Option<Logins>,
}

fn open(users: Option<&Path>) -> Result<Arc<dyn Frontend>> {
    let logins = users.map(Logins::new).transpose()?;
    Ok(Arc::new(Kafka { bulky: Semaphore::new(BULKY_ANSWERS), logins }))
}

impl Frontend for Kafka {
    fn log_in<'a>(
        &'a self,
        socket: &'a mut Socket,
        from: IpAddr,
    ) -> BoxFuture<'a, io::Result<Rights>> {
        match &self.logins {
            Some(logins) => Box::pin(logins.log_in(socket, from)),
            None => Box::pin(async { Err(io::Error::other("this node takes no passwords")) }),
        }
    }

    fn serve(&self, socket: Socket, door: Door) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(connection::serve(socket, door, &self.bulky))
    }
}
