//! Lets a client in by a name and a password.
//!
//! Until then it may send only a few small requests, none of which reaches the cluster.

mod exchange;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log_replica::Result;
use log_replica::gateway::{Rights, Socket};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

use self::exchange::MECHANISMS;
pub(crate) use self::exchange::{Exchange, Step};
use crate::apis::{Header, Request, decode};
use crate::code::Code;
use crate::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};
use crate::users::{self, Users};

const MAX_REQUEST_BYTES: usize = 8 << 10;

/// How long a login waits for the file, before it goes on with the users that were read before.
const READ_PATIENCE: Duration = Duration::from_secs(2);

/// Each failure delays the verdicts for its address by this much more, up to a limit that leaves time
/// to answer within `handshake_timeout`.
const PENALTY: Duration = Duration::from_millis(500);
const MAX_PENALTY: Duration = Duration::from_secs(2);
/// Addresses share this many clocks, so that they take no more memory however many they are.
const PENALTY_CLOCKS: usize = 4096;

const WRONG: &str = "the name or the password is wrong";

/// When each address may next learn whether a password was right. A right one waits too, or its
/// speed would tell a guesser all that it needs.
struct Penalties {
    clocks: Mutex<Vec<Instant>>,
    hasher: RandomState,
}

impl Penalties {
    fn verdict_at(&self, from: IpAddr, has_failed: bool) -> Instant {
        let (mut clocks, now) = (self.clocks.lock(), Instant::now());
        let clock = &mut clocks[self.hasher.hash_one(from) as usize % PENALTY_CLOCKS];
        if has_failed {
            *clock = (now.max(*clock) + PENALTY).min(now + MAX_PENALTY);
        }
        *clock
    }
}

/// The file, and what it held when it was last good.
struct UsersFile {
    path: PathBuf,
    /// With why the file was refused at the last reading, if it was.
    state: Mutex<(Arc<Users>, Option<String>)>,
}

impl UsersFile {
    fn reload(&self) {
        let (read, mut state) = (users::read(&self.path), self.state.lock());
        match read.map_err(|error| error.to_string()) {
            Ok(users) => *state = (Arc::new(users), None),
            Err(cause) if state.1.as_ref() == Some(&cause) => {}
            Err(cause) => {
                tracing::warn!("keeping the users that were read before: {cause}");
                state.1 = Some(cause);
            }
        }
    }
}

pub(crate) struct Logins {
    file: Arc<UsersFile>,
    seed: [u8; 16],
    penalties: Penalties,
    /// One reading at a time, so that a hung disk ties up one thread and none overtakes a later.
    reading: Arc<Semaphore>,
    /// A crowd of logins must leave threads for the logs.
    hashing: Arc<Semaphore>,
}

async fn in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let turn = turns.clone().acquire_owned().await;
    Ok(tokio::task::spawn_blocking(move || (work(), turn).0).await?)
}

async fn receive(socket: &mut Socket) -> io::Result<Bytes> {
    let frame = socket.incoming.next(MAX_REQUEST_BYTES).await?;
    frame.map(|(frame, _)| frame).ok_or(io::ErrorKind::UnexpectedEof.into())
}

async fn send(socket: &mut Socket, parts: &[Bytes]) -> io::Result<()> {
    socket.outgoing.send(parts, &socket.incoming.room()).await
}

/// The next request but for `ApiVersions`, which is answered here.
async fn next_request(socket: &mut Socket) -> io::Result<(Header, Request)> {
    loop {
        match decode(receive(socket).await?)? {
            (header, Request::ApiVersions(_), _) => {
                send(socket, &header.answer_with_versions()).await?
            }
            (header, request, _) => return Ok((header, request)),
        }
    }
}

fn not_logged_in() -> io::Error {
    io::Error::other(
        "it has no certificate and has not logged in: it needs security.protocol=SASL_SSL",
    )
}

impl Logins {
    pub fn new(file: &Path) -> Result<Self> {
        let state = Mutex::new((Arc::new(users::read(file)?), None));
        let clocks = Mutex::new(vec![Instant::now(); PENALTY_CLOCKS]);
        Ok(Self {
            file: Arc::new(UsersFile { path: file.into(), state }),
            seed: users::random()?,
            penalties: Penalties { clocks, hasher: RandomState::new() },
            reading: Arc::new(Semaphore::new(1)),
            hashing: Arc::new(Semaphore::new(2)),
        })
    }

    /// The file is read for every login, so a change needs no restart and no signal.
    async fn users(&self) -> Arc<Users> {
        let file = self.file.clone();
        if timeout(READ_PATIENCE, in_turn(&self.reading, move || file.reload())).await.is_err() {
            tracing::warn!("keeping the users that were read before: their file is slow to read");
        }
        self.file.state.lock().0.clone()
    }

    pub async fn log_in(&self, socket: &mut Socket, from: IpAddr) -> io::Result<Rights> {
        let (header, Request::SaslHandshake(asked)) = next_request(socket).await? else {
            return Err(not_logged_in());
        };
        let exchange = Exchange::start(&asked.mechanism, self.users().await, self.seed);
        let error = if exchange.is_some() { Code::NONE } else { Code::UNSUPPORTED_SASL_MECHANISM };
        let mechanisms = MECHANISMS.map(String::from).into();
        send(socket, &header.answer(&SaslHandshakeResponse { error, mechanisms })).await?;
        let Some(mut exchange) = exchange else {
            let (asked, known) = (asked.mechanism, MECHANISMS.join(", "));
            return Err(io::Error::other(format!(
                "it asks for SASL {asked:?}, and there are {known}"
            )));
        };
        loop {
            // After version 0 of the handshake, the tokens go bare.
            let (request, token) = match header.version {
                0 => (None, receive(socket).await?),
                _ => match next_request(socket).await? {
                    (header, Request::SaslAuthenticate(request)) => (Some(header), request.token),
                    _ => return Err(not_logged_in()),
                },
            };
            let step;
            (step, exchange) =
                in_turn(&self.hashing, move || (exchange.step(&token), exchange)).await?;
            if !matches!(step, Step::Challenge(_)) {
                sleep_until(self.penalties.verdict_at(from, matches!(step, Step::Refused))).await;
            }
            let mut answer = SaslAuthenticateResponse::default();
            match &step {
                Step::Challenge(token) | Step::Accepted(token, _) => {
                    answer.token = token.clone().into()
                }
                Step::Refused => {
                    (answer.error, answer.message) =
                        (Code::SASL_AUTHENTICATION_FAILED, Some(WRONG.into()));
                }
            }
            match request {
                Some(request) => send(socket, &request.answer(&answer)).await?,
                None if answer.error == Code::NONE => send(socket, &[answer.token]).await?,
                None => {}
            }
            match step {
                Step::Challenge(_) => {}
                Step::Accepted(_, rights) => return Ok(rights),
                Step::Refused => {
                    return Err(io::Error::other(format!("its login failed: {WRONG}")));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_delay_every_verdict_for_their_address_up_to_a_limit() {
        let (start, from) = (Instant::now(), IpAddr::from([127, 0, 0, 1]));
        let penalties = Penalties {
            clocks: Mutex::new(vec![start; PENALTY_CLOCKS]),
            hasher: RandomState::new(),
        };
        assert_eq!(penalties.verdict_at(from, false), start);
        let [first, second] = [(); 2].map(|()| penalties.verdict_at(from, true));
        assert!(first >= start + PENALTY && second >= first + PENALTY);
        assert_eq!(penalties.verdict_at(from, false), second);
        let last = (0..100).map(|_| penalties.verdict_at(from, true)).last().unwrap();
        assert!(last >= start + MAX_PENALTY && last <= Instant::now() + MAX_PENALTY);
    }
}
