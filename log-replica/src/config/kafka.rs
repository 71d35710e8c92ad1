//! The settings of the port for Kafka's clients.

use std::path::PathBuf;

use log_segment::Result;

use super::invalid;
use crate::gateway::OpenFrontend;
use crate::net::address;
use crate::protocol::NodeId;

#[derive(Clone, Debug, Default)]
pub(crate) struct KafkaSettings {
    pub listen: Option<String>,
    /// It is filled in when the port is open.
    pub advertise: Option<String>,
    pub auto_create_topics: Option<bool>,
    pub users: Option<PathBuf>,
    pub frontend: Option<OpenFrontend>,
}

impl KafkaSettings {
    pub(super) fn check(&self, id: NodeId, has_tls: bool) -> Result<()> {
        for address in self.listen.iter().chain(&self.advertise) {
            address::host(address)?;
        }
        let has_more =
            self.advertise.is_some() || self.users.is_some() || self.auto_create_topics.is_some();
        Err(invalid(match self.listen {
            None if has_more => "kafka_advertise, users and auto_create_topics need --kafka ADDR",
            None => return Ok(()),
            Some(_) if self.frontend.is_none() => {
                "this node lacks Kafka's protocol: build with the Cargo feature `kafka`, and in \
                 Rust pass the config through `tidelog::kafka::enable`"
            }
            Some(_) if i32::try_from(id.0).is_err() => {
                "Kafka's clients take only node ids up to 2147483647"
            }
            Some(_) if self.users.is_some() && !has_tls => {
                "passwords need TLS: with --users, give --tls-ca, --tls-cert and --tls-key"
            }
            Some(_) => return Ok(()),
        }))
    }
}
