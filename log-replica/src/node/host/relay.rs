//! Passes a client's connection on to the leader, for a client that can reach only this node.
//!
//! The bytes are copied and not read, so the leader's limits and order of appends hold as they do
//! for any client. The leader is told the client's right, and gives the connection no more.

use std::io;

use tokio::io::copy_bidirectional_with_sizes;

use super::Host;
use crate::net::Stream;
use crate::net::handshake::{Hello, Purpose, Relay, Wire, dial_for};
use crate::net::tls::Right;
use crate::node::hosted::Hosted;
use crate::protocol::NodeId;

const BUFFER_BYTES: usize = 32 << 10;

/// A connection to the leader, on behalf of one client.
pub(super) struct Upstream {
    leader: NodeId,
    stream: Stream,
}

impl Upstream {
    /// `None` if this node leads. The error is what to tell the client.
    pub async fn dial(host: &Host, right: Right) -> Result<Option<Self>, String> {
        let leadership = host.default_log.leadership();
        if leadership.is_leader {
            return Ok(None);
        }
        let member = |id| host.default_log.with_record(|record| record.members.get(&id).cloned());
        let address = |id| Some((id, member(id)??.address));
        let (leader, address) =
            leadership.leader.and_then(address).ok_or("it knows of no leader")?;
        let hello = Hello { purpose: Purpose::Client, cluster: host.cluster() };
        let relay = Relay::ForClient { is_admin: right >= Right::Admin };
        match dial_for(&address, &host.credentials, &hello, Wire::Relayed(relay)).await {
            Ok((stream, _)) => Ok(Some(Self { leader, stream })),
            Err(failed) => Err(format!("it cannot pass the connection on: {}", failed.error)),
        }
    }

    /// Ends with either connection, or once another node leads. The client then dials again.
    pub async fn serve(mut self, host: &Host, mut client: Stream) -> io::Result<()> {
        let mut leaderships = host.default_log.watch_leadership();
        let is_replaced =
            leaderships.wait_for(|now| now.leader.is_some_and(|id| id != self.leader));
        let copied = copy_bidirectional_with_sizes(
            &mut client,
            &mut self.stream,
            BUFFER_BYTES,
            BUFFER_BYTES,
        );
        tokio::select! {
            copied = copied => copied.map(drop),
            _ = is_replaced => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use log_core::Offset;
    use log_segment::Error;
    use tidelog_testkit::{Authority, PATIENCE, free_address};

    use super::*;
    use crate::api::{Answer, ClientRequest};
    use crate::net::link::Link;
    use crate::net::tls::Credentials;
    use crate::{Config, Node, Security};

    #[tokio::test]
    async fn a_relayed_client_has_its_own_right_and_cannot_claim_a_greater_one() {
        let (authority, root) = (Authority::default(), tempfile::TempDir::new().unwrap());
        let peers = [1, 2].map(|id| (id, free_address()));
        let security = |name: &str, right| {
            let files = authority.issue(name, &peers[0].1, right);
            Security::tls(files.ca, files.cert, files.key)
        };
        let mut nodes = Vec::new();
        for (id, address) in &peers {
            let config = Config::new(root.path().join(id.to_string())).id(*id).peers(peers.clone());
            let config = config.security(security(address, Some("tidelog:peer")));
            nodes.push(Node::serve(config).await.unwrap());
        }
        let status = nodes[0].client().with_timeout(PATIENCE).wait_healthy().await.unwrap();
        let leader = status.leader.unwrap().0 as usize - 1;
        for (right, to, relay, may_trim) in [
            (Some("tidelog:admin"), 1 - leader, Relay::ToLeader, true),
            (None, 1 - leader, Relay::ToLeader, false),
            (None, leader, Relay::ForClient { is_admin: true }, false),
        ] {
            let credentials = Credentials::load(&security("client", right)).unwrap();
            let (address, hello) =
                (&peers[to].1, Hello { purpose: Purpose::Client, cluster: None });
            let (stream, _) =
                dial_for(address, &credentials, &hello, Wire::Relayed(relay)).await.unwrap();
            let link = Link::<_, Answer>::new(stream, address, 1 << 20);
            match link.call(ClientRequest::Trim(Offset(0))).await.unwrap().map_err(Error::from) {
                Ok(_) => assert!(may_trim),
                Err(error) => {
                    assert!(!may_trim && error.to_string().contains("tidelog:admin"), "{error}")
                }
            }
        }
    }
}
