//! Addresses that nobody else takes, and a proxy that can cut and slow links.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

/// A loopback address that stays free while a node on it is down.
///
/// On Linux the host part is made from the process id, so that tests in other processes and the
/// system's choice of ports never meet it.
pub fn free_address() -> String {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let (host, first) = match cfg!(target_os = "linux") {
        true => (Ipv4Addr::new(127, 64 + high, middle, low), 10_000),
        false => (Ipv4Addr::LOCALHOST, 10_000 + u16::from(low) * 80),
    };
    loop {
        let port = first + NEXT.fetch_add(1, Ordering::Relaxed);
        if is_free(host, port) {
            return format!("{host}:{port}");
        }
    }
}

/// Binds without listening. A listener could live on for a moment in a child that another thread
/// is just starting, and would then be in the way.
fn is_free(host: Ipv4Addr, port: u16) -> bool {
    use rustix::net::{AddressFamily, SocketType, bind, socket, sockopt};
    let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    bind(&socket, &std::net::SocketAddrV4::new(host, port)).is_ok()
}

#[derive(Debug, Default)]
struct Rules {
    /// Addresses of the nodes whose connections are cut. The empty one cuts all.
    cut: Mutex<BTreeSet<String>>,
    closed: AtomicBool,
    /// Bytes a second, in each direction.
    rate: Mutex<Option<u64>>,
    /// For each direction, when the link has carried all that it has been given.
    busy_until: [Mutex<Option<Instant>>; 2],
    /// What each HTTP request waits, and how many there have been.
    request_delay: Mutex<Duration>,
    requests: AtomicU64,
}

#[derive(Clone, Copy)]
enum Direction {
    ToServer,
    ToCaller,
}

impl Rules {
    /// How much one connection may put on the link at a time: about 5 ms of it.
    fn slice(&self) -> usize {
        let rate = self.rate.lock().unwrap().unwrap_or(u64::MAX);
        (rate / 200).clamp(1, 64 << 10) as usize
    }

    /// Waits until the link has carried `bytes`, behind those of other connections.
    fn pace(&self, direction: Direction, bytes: usize) {
        let Some(rate) = *self.rate.lock().unwrap() else { return };
        let now = Instant::now();
        let mut busy_until = self.busy_until[direction as usize].lock().unwrap();
        // A thread that overslept may make up for it, or the link would be slower than its rate.
        let earliest = now - Duration::from_millis(20);
        let start = busy_until.map_or(now, |until| until.max(earliest));
        let end = *busy_until.insert(start + Duration::from_secs_f64(bytes as f64 / rate as f64));
        drop(busy_until);
        thread::sleep(end.saturating_duration_since(now));
    }

    /// A client that waits for each answer starts every request with a write of its own.
    fn on_bytes(&self, bytes: &[u8]) {
        if ["GET /", "PUT /", "HEAD /", "POST /", "DELETE /"]
            .iter()
            .any(|it| bytes.starts_with(it.as_bytes()))
        {
            self.requests.fetch_add(1, Ordering::Relaxed);
            let delay = *self.request_delay.lock().unwrap();
            thread::sleep(delay);
        }
    }

    /// A node's greeting holds its address, followed by the byte that says if a cluster is named.
    fn cuts(&self, greeting: &[u8]) -> bool {
        let holds = |name: &String| {
            let mut places = greeting.windows(name.len() + 1);
            name.is_empty()
                || places.any(|at| at.starts_with(name.as_bytes()) && at[name.len()] < 2)
        };
        self.cut.lock().unwrap().iter().any(holds)
    }
}

/// Stands in front of a server. A cut link goes silent, as in a real partition, and what was sent
/// meanwhile arrives when it heals.
#[derive(Debug)]
pub struct Proxy {
    address: String,
    rules: Arc<Rules>,
}

impl Proxy {
    /// Starts forwarding to `server`.
    pub fn start(server: &str) -> Self {
        let (address, rules) = (free_address(), Arc::<Rules>::default());
        let listener = TcpListener::bind(&address).unwrap();
        let (server, shared) = (server.to_owned(), rules.clone());
        thread::spawn(move || {
            let open = |_: &_| !shared.closed.load(Ordering::Relaxed);
            for caller in listener.incoming().take_while(open).flatten() {
                let (server, rules) = (server.clone(), shared.clone());
                thread::spawn(move || connect(caller, &server, rules));
            }
        });
        Self { address, rules }
    }

    /// Where callers should connect.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Cuts the connections that come from the node with this address.
    pub fn cut_from(&self, node: &str) {
        self.rules.cut.lock().unwrap().insert(node.to_owned());
    }

    /// Cuts every connection.
    pub fn cut_all(&self) {
        self.cut_from("");
    }

    /// Limits the bytes a second in each direction, which all connections share. `None` lifts that.
    pub fn set_rate(&self, bytes_per_second: Option<u64>) {
        *self.rules.rate.lock().unwrap() = bytes_per_second;
    }

    /// Holds each HTTP request back for this long.
    pub fn delay_requests(&self, delay: Duration) {
        *self.rules.request_delay.lock().unwrap() = delay;
    }

    /// How many HTTP requests have passed.
    pub fn requests(&self) -> u64 {
        self.rules.requests.load(Ordering::Relaxed)
    }

    /// Mends every cut.
    pub fn heal(&self) {
        self.rules.cut.lock().unwrap().clear();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.rules.closed.store(true, Ordering::Relaxed);
        self.heal();
        self.set_rate(None);
        let _ = TcpStream::connect(&self.address);
    }
}

fn connect(caller: TcpStream, server: &str, rules: Arc<Rules>) -> std::io::Result<()> {
    let mut greeting = vec![0; 256];
    let length = caller.peek(&mut greeting)?;
    greeting.truncate(length);
    let server = TcpStream::connect(server)?;
    caller.set_nodelay(true)?;
    server.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| forward(&server, &caller, Direction::ToCaller, &rules, &greeting));
        forward(&caller, &server, Direction::ToServer, &rules, &greeting);
    });
    Ok(())
}

fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    direction: Direction,
    rules: &Rules,
    greeting: &[u8],
) {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = from.read(&mut buffer[..rules.slice()]).unwrap_or(0);
        rules.on_bytes(&buffer[..length]);
        rules.pace(direction, length);
        while rules.cuts(greeting) {
            thread::sleep(Duration::from_millis(20));
        }
        if length == 0 || to.write_all(&buffer[..length]).is_err() {
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
            return;
        }
    }
}
