//! The port for Kafka's clients. It has the main port's certificates, seats and limit on handshakes.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use log_segment::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::{Door, Frontend, Rights, Socket};
use crate::Config;
use crate::net::descriptors::reserved_below;
use crate::net::handshake::{Listener, close_gently, listen, tune};
use crate::net::tls::{Access, Credentials};
use crate::net::{Stream, address};
use crate::node::host::Host;
use crate::node::host::listener::{Eviction, Seat, accept_all, in_time};
use crate::runtime::unblock;

pub(in crate::node) struct KafkaPort {
    listener: Listener,
    address: SocketAddr,
    frontend: Arc<dyn Frontend>,
}

/// The first of these addresses whose host is not "any", with another port.
fn reachable<'a>(addresses: impl IntoIterator<Item = &'a String>, port: u16) -> Result<String> {
    for address in addresses {
        if !address::host(address)?.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
            return Ok(format!("{}:{port}", address.rsplit_once(':').unwrap_or_default().0));
        }
    }
    let message =
        "Kafka's clients must be told a host to connect to: give --kafka-advertise HOST:PORT";
    Err(Error::new(ErrorKind::InvalidInput, message))
}

impl KafkaPort {
    /// Listens, if the config asks for that, and fills in the address to advertise.
    pub async fn open(config: &mut Config, credentials: &Credentials) -> Result<Option<Self>> {
        let kafka = &mut config.kafka;
        let (Some(own), Some(open)) = (&kafka.listen, kafka.frontend) else { return Ok(None) };
        let listener = listen(own, credentials.loopback_only()).await?;
        let address = listener.local_addr()?;
        if kafka.advertise.is_none() {
            let among_peers = &config.protocol.peers[&config.protocol.id];
            kafka.advertise = Some(reachable([own, among_peers], address.port())?);
        }
        let users = kafka.users.clone();
        let frontend = unblock(move || open(users.as_deref())).await?;
        Ok(Some(Self { listener, address, frontend }))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn run(self, host: Arc<Host>) {
        let Self { listener, address, frontend } = self;
        tracing::info!("Kafka's clients are served on {address}");
        let attend = move |host, socket, evicted| attend(host, frontend.clone(), socket, evicted);
        accept_all(host, listener, attend).await
    }
}

/// The stream, and the client's rights unless it has to log in first.
async fn secure(host: &Host, socket: TcpStream) -> io::Result<(Stream, Option<Access>)> {
    let Some(certificates) = host.credentials.certificates().await else {
        return Ok((Box::new(socket), Some(Access::full())));
    };
    let has_users = host.config.kafka.users.is_some();
    let config = if has_users { &certificates.server_with_login } else { &certificates.server };
    match TlsAcceptor::from(config.clone()).accept(socket).into_fallible().await {
        Ok(stream) => {
            let access = stream.get_ref().1.peer_certificates().map(|it| Access::of(Some(it)));
            Ok((Box::new(stream), access))
        }
        Err((cause, socket)) => {
            close_gently(Box::new(socket)).await;
            Err(io::Error::new(cause.kind(), format!("this port needs TLS, which failed: {cause}")))
        }
    }
}

async fn attend(
    host: Arc<Host>,
    frontend: Arc<dyn Frontend>,
    socket: TcpStream,
    evicted: Eviction,
) -> io::Result<()> {
    tune(&socket)?;
    let (descriptor_limit, from) = (reserved_below(&socket), socket.peer_addr()?.ip());
    let handshake = async {
        let (stream, access) = secure(&host, socket).await?;
        let mut socket = Socket::new(stream, &host.budgets);
        let access = match access {
            Some(access) => access,
            None => {
                let Rights { is_admin, grants } = frontend.log_in(&mut socket, from).await?;
                Access::of_user(is_admin, grants)
            }
        };
        Ok((socket, Arc::new(access)))
    };
    let (socket, access) = in_time(&host, evicted, handshake).await?;
    let _seat = Seat::take(&host, descriptor_limit).map_err(io::Error::other)?;
    frontend.serve(socket, Door { host: host.clone(), access, from }).await
}
