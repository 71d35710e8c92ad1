//! A real S3 server: SeaweedFS, with one bucket.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Process, free_address, wait_until};

/// A running server, from `PATH` or from where `scripts/fetch-tools` puts it.
#[derive(Debug)]
pub struct S3Server {
    process: Option<Process>,
    command: Command,
    address: String,
    _dir: TempDir,
}

impl S3Server {
    /// The bucket that it has.
    pub const BUCKET: &str = "history";
    /// The secret of its one user.
    pub const SECRET: &str = "a-secret-for-tests";

    /// Starts one, and waits until it takes objects. Without SeaweedFS it says so and gives `None`,
    /// unless `TIDELOG_TEST_S3` is set.
    pub fn start() -> Option<Self> {
        let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/bin/weed");
        let program = if fetched.exists() { &fetched } else { Path::new("weed") };
        if let Err(cause) = Command::new(program).arg("version").output() {
            assert!(std::env::var_os("TIDELOG_TEST_S3").is_none(), "cannot run weed: {cause}");
            // `eprintln!` would be captured.
            let _ = writeln!(std::io::stderr(), "SeaweedFS is missing, so S3 is not tested");
            return None;
        }
        let (dir, address) = (TempDir::new().unwrap(), free_address());
        // The bucket is made without keys, which spares signing that request.
        let users = format!(
            r#"{{"identities": [
                {{"name": "anonymous", "actions": ["Admin"]}},
                {{"name": "test", "actions": ["Read", "List", "Write:{}"],
                  "credentials": [{{"accessKey": "test", "secretKey": "{}"}}]}}]}}"#,
            Self::BUCKET,
            Self::SECRET
        );
        std::fs::write(dir.path().join("users.json"), users).unwrap();
        let (host, port) = address.split_once(':').unwrap();
        let mut command = Command::new(program);
        command.current_dir(&dir).stdout(Stdio::null()).stderr(Stdio::null());
        command.args(["server", "-dir=.", "-s3", "-s3.config=users.json", "-s3.port", port]);
        command.args(["-ip", host, "-ip.bind", host, "-master.telemetry=false"]);
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        command.args(["-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=256"]);
        // Its other raft takes many seconds to elect the only member.
        command.arg("-master.raftHashicorp");
        let services = ["master", "volume", "filer"].map(|it| format!("-{it}.port"));
        let flags = services.into_iter().flat_map(|it| [format!("{it}.grpc"), it]);
        for flag in flags.chain(["-s3.port.grpc".into()]) {
            command.args([&flag, free_address().split_once(':').unwrap().1]);
        }
        let mut server = Self { process: None, command, address, _dir: dir };
        server.restart();
        Some(server)
    }

    /// The `AWS_*` variables of a client. With all of them given, it asks nobody else for any.
    pub fn settings(&self) -> Vec<(String, String)> {
        Self::settings_at(&self.address)
    }

    /// Where it listens.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// As [`Self::settings`], for a client that reaches it through a proxy.
    pub fn settings_at(address: &str) -> Vec<(String, String)> {
        let all = [
            ("AWS_ENDPOINT", &*format!("http://{address}")),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET),
        ];
        all.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// Kills it.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Starts it again on its data, and waits until it takes objects.
    pub fn restart(&mut self) {
        self.kill();
        let mut process = Process::spawn(&mut self.command);
        wait_until("the S3 server takes an object", || {
            assert_eq!(process.ended(), None, "SeaweedFS ended: {:?}", self.command);
            let _ = self.put(Self::BUCKET, "");
            self.put(&format!("{}/ready", Self::BUCKET), "yes").is_ok_and(|it| it.contains(" 200 "))
        });
        self.process = Some(process);
    }

    fn put(&self, path: &str, body: &str) -> std::io::Result<String> {
        let (mut socket, length) = (TcpStream::connect(&self.address)?, body.len());
        write!(socket, "PUT /{path} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}")?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer).map(|_| answer)
    }
}
