//! Opening a connection: TCP, TLS, then a greeting each way.
//!
//! A greeting is eight magic bytes, the wire version, and one frame. The magic and the version
//! keep their form for ever. A node welcomes a caller in the caller's version, and refuses in
//! version 1, which every release reads.
//!
//! Version 2 differs from 1 only in that the caller's greeting ends with a [`Relay`]. It is spoken
//! only where that is needed.
//!
//! Version 3 has the greeting of version 1, and carries the requests and messages of topics. The
//! default log never uses it, so it works between releases as before.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use log_core::LogId;
use log_segment::{Error, ErrorKind, Result};
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::tls::{Access, Credentials, Right};
use super::{Stream, address, frame, printable};

const MAGIC: [u8; 8] = *b"tidelog\0";
const VERSION: u16 = 1;
const RELAY_VERSION: u16 = 2;
const TOPICS_VERSION: u16 = 3;
const GREETING_BYTES: usize = 4096;
/// The first byte of a TLS handshake.
const TLS_RECORD: u8 = 22;
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Which cluster, and which of its logs, a connection is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ClusterKey {
    pub cluster: u128,
    pub log: LogId,
}

impl std::fmt::Display for ClusterKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cluster {:032x} (log {})", self.cluster, self.log)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Client,
    /// Replication messages from the node that others reach at this address.
    Peer {
        address: String,
    },
    /// Calls to the coordinator from the node at this address.
    Coordinator {
        address: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub purpose: Purpose,
    /// `None` if the caller knows of no cluster yet.
    pub cluster: Option<ClusterKey>,
}

/// A client's connection that reaches the leader through another member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Relay {
    /// From the client to the member: pass this connection on, unless you lead.
    ToLeader,
    /// From the member to the leader, for a client that has or lacks an administrator's right.
    ForClient { is_admin: bool },
}

/// What a connection carries, which decides its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wire {
    DefaultLog,
    Relayed(Relay),
    Topics,
}

impl Wire {
    fn version(self) -> u16 {
        match self {
            Self::DefaultLog => VERSION,
            Self::Relayed(_) => RELAY_VERSION,
            Self::Topics => TOPICS_VERSION,
        }
    }
}

/// The node's cluster if it has one, or why it refuses.
pub(crate) type Welcome = Result<Option<ClusterKey>, Rejection>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rejection {
    pub reason: String,
    /// Whether the same attempt could succeed later.
    pub passing: bool,
}

/// Why a connection could not be made.
#[derive(Debug)]
pub(crate) struct DialError {
    /// `Unavailable` if trying again may help, `InvalidInput` if the settings are wrong.
    pub error: Error,
    /// Nothing listens there: the process is gone, not merely slow or cut off.
    pub dead: bool,
}

impl From<Error> for DialError {
    fn from(error: Error) -> Self {
        Self { error, dead: false }
    }
}

async fn greet(stream: &mut Stream, version: u16, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = [&MAGIC[..], &version.to_le_bytes()].concat();
    frame::encode(message, &mut bytes)?;
    stream.write_all(&bytes).await?;
    stream.flush().await
}

async fn read_version(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<u16> {
    let invalid = |message: String| io::Error::new(io::ErrorKind::InvalidData, message);
    let mut magic = [0; MAGIC.len()];
    stream.read_exact(&mut magic).await?;
    if magic != MAGIC {
        let start = magic.escape_ascii();
        return Err(invalid(format!("it does not speak tidelog: it began with \"{start}\"")));
    }
    match stream.read_u16_le().await? {
        known @ VERSION..=TOPICS_VERSION => Ok(known),
        other => Err(invalid(format!(
            "wire version {other} meets a release that speaks up to version {TOPICS_VERSION}: \
             upgrade the older side"
        ))),
    }
}

pub(crate) async fn read_hello(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(Hello, Wire)> {
    match read_version(stream).await? {
        VERSION => Ok((frame::read_exactly_one(stream, GREETING_BYTES).await?, Wire::DefaultLog)),
        TOPICS_VERSION => {
            Ok((frame::read_exactly_one(stream, GREETING_BYTES).await?, Wire::Topics))
        }
        _ => {
            let (hello, relay) = frame::read_exactly_one(stream, GREETING_BYTES).await?;
            Ok((hello, Wire::Relayed(relay)))
        }
    }
}

pub(crate) async fn read_welcome(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Welcome> {
    read_version(stream).await?;
    frame::read_exactly_one(stream, GREETING_BYTES).await
}

async fn resolve(address: &str, loopback_only: bool) -> Result<Vec<SocketAddr>> {
    address::host(address)?;
    let resolved: Vec<_> = tokio::net::lookup_host(address)
        .await
        .map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot resolve {address}: {cause}"))
        })?
        .collect();
    if loopback_only {
        address::require_loopback(address, &resolved)?;
    }
    Ok(resolved)
}

/// A forked child must not keep the port, or the node could not start again while that lives.
pub(crate) type Listener = log_segment::disk::Uninherited<TcpListener>;

pub(crate) async fn listen(address: &str, loopback_only: bool) -> Result<Listener> {
    let resolved = resolve(address, loopback_only)
        .await
        .map_err(|error| Error::new(ErrorKind::InvalidInput, error.to_string()))?;
    TcpListener::bind(&resolved[..]).await.map(Listener::new).map_err(|cause| {
        let advice = match cause.kind() {
            io::ErrorKind::AddrInUse => "; stop what uses the port, or choose another",
            _ => "",
        };
        Error::new(ErrorKind::Io, format!("cannot listen on {address}: {cause}{advice}"))
    })
}

pub(crate) fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    // The kernel would otherwise take megabytes at once, and on a slow link a writer would see no
    // progress for many seconds.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_notsent_lowat(256 << 10)?;
    let every = Duration::from_secs(10);
    let keepalive = socket2::TcpKeepalive::new().with_time(every).with_interval(every);
    socket2::SockRef::from(socket).set_tcp_keepalive(&keepalive)
}

/// Connects to a node, and returns the stream and the node's cluster.
pub(crate) async fn dial(
    address: &str,
    credentials: &Credentials,
    hello: &Hello,
) -> Result<(Stream, Option<ClusterKey>), DialError> {
    dial_for(address, credentials, hello, Wire::DefaultLog).await
}

/// Like [`dial`], for any kind of connection.
pub(crate) async fn dial_for(
    address: &str,
    credentials: &Credentials,
    hello: &Hello,
    wire: Wire,
) -> Result<(Stream, Option<ClusterKey>), DialError> {
    let attempt = async {
        let resolved = resolve(address, credentials.loopback_only()).await?;
        let failed = |cause: io::Error| {
            let (kind, advice) = match cause.kind() {
                io::ErrorKind::InvalidData
                    if cause.get_ref().is_some_and(|e| e.is::<rustls::Error>()) =>
                {
                    (
                        ErrorKind::InvalidInput,
                        "; check that both sides use TLS with the same authority",
                    )
                }
                io::ErrorKind::InvalidData => (ErrorKind::InvalidInput, ""),
                _ => (ErrorKind::Unavailable, ""),
            };
            let error = Error::new(kind, format!("cannot connect to {address}: {cause}{advice}"));
            DialError { error, dead: cause.kind() == io::ErrorKind::ConnectionRefused }
        };
        let socket = TcpStream::connect(&resolved[..]).await.map_err(failed)?;
        // Dialling a free local port can, by chance, connect a socket to itself.
        if socket.local_addr().ok() == socket.peer_addr().ok() {
            let _ = socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO));
            return Err(failed(io::ErrorKind::ConnectionRefused.into()));
        }
        tune(&socket).map_err(failed)?;
        // After a partition, a new connection is quicker than TCP's backed-off retransmissions.
        #[cfg(target_os = "linux")]
        if hello.purpose != Purpose::Client {
            let limit = Some(Duration::from_secs(10));
            socket2::SockRef::from(&socket).set_tcp_user_timeout(limit).map_err(failed)?;
        }
        let mut stream: Stream = match credentials.certificates().await {
            None => Box::new(socket),
            Some(certificates) => {
                let name = ServerName::try_from(address::host(address)?.to_owned())
                    .map_err(|cause| failed(io::Error::new(io::ErrorKind::InvalidData, cause)))?;
                let connector = TlsConnector::from(certificates.client.clone());
                let stream = connector.connect(name, socket).await.map_err(failed)?;
                Right::of(stream.get_ref().1.peer_certificates())
                    .require(Right::Peer, &format!("acting as the node at {address}"))?;
                Box::new(stream)
            }
        };
        let greeted = match wire {
            Wire::Relayed(relay) => greet(&mut stream, RELAY_VERSION, &(hello, relay)).await,
            _ => greet(&mut stream, wire.version(), hello).await,
        };
        greeted.map_err(failed)?;
        match read_welcome(&mut stream).await.map_err(failed)? {
            Ok(cluster) => Ok((stream, cluster)),
            Err(Rejection { reason, passing }) => {
                let kind = if passing { ErrorKind::Unavailable } else { ErrorKind::InvalidInput };
                Err(Error::new(kind, format!("{address} refuses: {}", printable(&reason))).into())
            }
        }
    };
    tokio::time::timeout(HANDSHAKE_TIMEOUT, attempt).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::Unavailable, format!("{address} does not answer")).into())
    })
}

/// A connection that has said what it wants and awaits the answer.
pub(crate) struct Caller {
    stream: Stream,
    pub hello: Hello,
    pub wire: Wire,
    pub access: Access,
}

/// Takes a new connection through TLS and reads its greeting. The caller limits the time.
pub(crate) async fn accept(socket: TcpStream, credentials: &Credentials) -> io::Result<Caller> {
    tune(&socket)?;
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let (mut stream, mut access): (Stream, _) = match credentials.certificates().await {
        None => (Box::new(socket), Access::full()),
        Some(_) if first != [TLS_RECORD] => {
            let reason = "this node needs TLS: give --tls-ca, --tls-cert and --tls-key";
            return Err(refuse(Box::new(socket), reason.into(), false).await);
        }
        Some(certificates) => {
            let acceptor = TlsAcceptor::from(certificates.server.clone());
            match acceptor.accept(socket).into_fallible().await {
                Ok(stream) => {
                    let access = Access::of(stream.get_ref().1.peer_certificates());
                    (Box::new(stream), access)
                }
                Err((cause, socket)) => {
                    close_gently(Box::new(socket)).await;
                    return Err(cause);
                }
            }
        }
    };
    match read_hello(&mut stream).await {
        // A client that claims to be relayed can only lower its own right.
        Ok((hello, wire @ Wire::Relayed(Relay::ForClient { is_admin }))) => {
            access.right = access.right.min(if is_admin { Right::Admin } else { Right::Client });
            Ok(Caller { stream, hello, wire, access })
        }
        Ok((hello, wire)) => Ok(Caller { stream, hello, wire, access }),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
            Err(refuse(stream, format!("the greeting is wrong: {cause}"), false).await)
        }
        Err(cause) => Err(cause),
    }
}

async fn refuse(mut stream: Stream, reason: String, passing: bool) -> io::Error {
    // Every release reads a refusal in the first version.
    let refusal = Welcome::Err(Rejection { reason: reason.clone(), passing });
    let _ = greet(&mut stream, VERSION, &refusal).await;
    close_gently(stream).await;
    io::Error::other(reason)
}

/// Closing a socket with unread bytes resets it, which can cost the other side our explanation.
pub(crate) async fn close_gently(mut stream: Stream) {
    let _ = stream.shutdown().await;
    let (mut rest, mut nowhere) = (stream.take(64 << 10), tokio::io::sink());
    let drained = tokio::io::copy(&mut rest, &mut nowhere);
    let _ = tokio::time::timeout(Duration::from_secs(1), drained).await;
}

impl Caller {
    /// Lets the caller in, if it has the right and means this cluster.
    pub async fn welcome(mut self, ours: Option<ClusterKey>) -> io::Result<Stream> {
        if self.hello.purpose != Purpose::Client
            && let Err(error) = self.access.right.require(Right::Peer, "joining in as a node")
        {
            return Err(refuse(self.stream, error.to_string(), false).await);
        }
        if let (Some(ours), Some(theirs)) = (ours, self.hello.cluster)
            && ours != theirs
        {
            let reason = format!("it belongs to {ours}, and the caller to {theirs}");
            return Err(refuse(self.stream, reason, false).await);
        }
        // Its requests name no cluster, and this node may yet join another than the caller's.
        if self.wire == Wire::Topics && ours.is_none() && self.hello.cluster.is_some() {
            return Err(refuse(self.stream, "it has not joined a cluster yet".into(), true).await);
        }
        greet(&mut self.stream, self.wire.version(), &Welcome::Ok(ours)).await?;
        Ok(self.stream)
    }

    pub async fn turn_away(self, reason: String) -> io::Error {
        refuse(self.stream, reason, true).await
    }
}

#[cfg(test)]
mod tests {
    use tidelog_testkit::Authority;

    use super::*;
    use crate::Security;

    /// Why a node of cluster 1 refuses a caller with this right and this greeting, if it does.
    async fn refusal(right: Option<&str>, purpose: Purpose, cluster: u128) -> Option<String> {
        let authority = Authority::default();
        let [node, caller] =
            [("node", Some("tidelog:peer")), ("caller", right)].map(|(name, right)| {
                let files = authority.issue(name, "127.0.0.1", right);
                Credentials::load(&Security::tls(files.ca, files.cert, files.key)).unwrap()
            });
        let listener = listen("127.0.0.1:0", true).await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let key = |cluster| Some(ClusterKey { cluster, log: LogId(1) });
        let welcomed = async {
            let socket = listener.accept().await.unwrap().0;
            accept(socket, &node).await.unwrap().welcome(key(1)).await
        };
        let hello = Hello { purpose, cluster: key(cluster) };
        let (welcomed, dialled) = tokio::join!(welcomed, dial(&address, &caller, &hello));
        assert_eq!(welcomed.is_ok(), dialled.is_ok());
        dialled.err().map(|failed| failed.error.to_string())
    }

    #[tokio::test]
    async fn only_a_peer_certificate_opens_a_connection_between_nodes() {
        let address = String::new;
        for purpose in
            [Purpose::Peer { address: address() }, Purpose::Coordinator { address: address() }]
        {
            assert_eq!(refusal(Some("tidelog:peer"), purpose.clone(), 1).await, None);
            for right in [None, Some("tidelog:admin")] {
                assert!(refusal(right, purpose.clone(), 1).await.unwrap().contains("tidelog:peer"));
            }
        }
    }

    #[tokio::test]
    async fn a_caller_that_expects_another_cluster_is_told_both() {
        assert_eq!(refusal(None, Purpose::Client, 1).await, None);
        let reason = refusal(None, Purpose::Client, 0xabc).await.unwrap();
        assert!(reason.contains("0001 (log") && reason.contains("0abc (log"), "{reason}");
    }
}
