//! A real etcd of one member.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Authority, Files, Process, free_address, wait_until};

/// A running etcd, from `PATH` or from where `scripts/fetch-tools` puts it.
#[derive(Debug)]
pub struct Etcd {
    process: Option<Process>,
    url: String,
    peer_url: String,
    /// Plain text, even where clients need TLS.
    health_address: String,
    tls: Option<Files>,
    dir: TempDir,
}

impl Etcd {
    /// Starts one with no data, and waits until it answers.
    pub fn start() -> Self {
        Self::launch(format!("http://{}", free_address()), None)
    }

    /// Starts one that shows a certificate from `authority`, and wants one from it of each client.
    pub fn start_with_tls(authority: &Authority) -> Self {
        let address = free_address();
        Self::launch(format!("https://{address}"), Some(authority.issue("etcd", &address, None)))
    }

    fn launch(url: String, tls: Option<Files>) -> Self {
        let (peer_url, health_address) = (format!("http://{}", free_address()), free_address());
        let dir = TempDir::new().unwrap();
        let mut etcd = Self { process: None, url, peer_url, health_address, tls, dir };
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

    /// Copies its data as it is now, for [`Self::restore`]. It restarts meanwhile.
    pub fn save(&mut self) {
        self.kill();
        let mut copy = Command::new("cp");
        assert!(copy.arg("-a").arg(self.data()).arg(self.saved()).status().unwrap().success());
        self.restart();
    }

    /// Restarts it on the data that was saved, so that its revision goes back.
    pub fn restore(&mut self) {
        self.kill();
        std::fs::remove_dir_all(self.data()).unwrap();
        std::fs::rename(self.saved(), self.data()).unwrap();
        self.restart();
    }

    fn data(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    fn saved(&self) -> PathBuf {
        self.dir.path().join("saved")
    }

    /// Starts it again on its data, and waits until it answers.
    pub fn restart(&mut self) {
        self.kill();
        let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/bin/etcd");
        let mut command = Command::new(if fetched.exists() { &fetched } else { Path::new("etcd") });
        command.arg("--data-dir").arg(self.data());
        command.args(["--listen-client-urls", &self.url, "--advertise-client-urls", &self.url]);
        command.args(["--listen-peer-urls", &self.peer_url]);
        command.args(["--initial-advertise-peer-urls", &self.peer_url]);
        command.args(["--initial-cluster", &format!("default={}", self.peer_url)]);
        command.args(["--listen-metrics-urls", &format!("http://{}", self.health_address)]);
        // The default makes each login take long on a busy machine.
        command.args(["--bcrypt-cost", "4"]);
        if let Some(Files { ca, cert, key }) = &self.tls {
            command.arg("--client-cert-auth").arg("--trusted-ca-file").arg(ca);
            command.arg("--cert-file").arg(cert).arg("--key-file").arg(key);
        }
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
        let mut socket = TcpStream::connect(&self.health_address)?;
        socket.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer).map(|_| answer)
    }
}
