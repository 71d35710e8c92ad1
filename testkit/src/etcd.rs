//! A real etcd of one member.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Process, free_address, wait_until};

/// A running etcd, from `PATH` or from where `scripts/fetch-tools` puts it.
#[derive(Debug)]
pub struct Etcd {
    process: Option<Process>,
    url: String,
    peer_url: String,
    dir: TempDir,
}

impl Etcd {
    /// Starts one with no data, and waits until it answers.
    pub fn start() -> Self {
        let [url, peer_url] = [(); 2].map(|()| format!("http://{}", free_address()));
        let mut etcd = Self { process: None, url, peer_url, dir: TempDir::new().unwrap() };
        etcd.restart();
        etcd
    }

    /// Where clients reach it.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Kills it.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Starts it again on its data, and waits until it answers.
    pub fn restart(&mut self) {
        self.kill();
        let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/bin/etcd");
        let mut command = Command::new(if fetched.exists() { &fetched } else { Path::new("etcd") });
        command.arg("--data-dir").arg(self.dir.path().join("data"));
        command.args(["--listen-client-urls", &self.url, "--advertise-client-urls", &self.url]);
        command.args(["--listen-peer-urls", &self.peer_url]);
        command.args(["--initial-advertise-peer-urls", &self.peer_url]);
        command.args(["--initial-cluster", &format!("default={}", self.peer_url)]);
        if cfg!(target_arch = "aarch64") {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        let mut process = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
        wait_until("etcd is healthy", || {
            assert_eq!(process.ended(), None, "etcd ended: {command:?}");
            self.health().is_ok_and(|answer| answer.contains(r#""health":"true""#))
        });
        self.process = Some(process);
    }

    fn health(&self) -> std::io::Result<String> {
        let mut socket = TcpStream::connect(self.url.trim_start_matches("http://"))?;
        socket.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer).map(|_| answer)
    }
}
