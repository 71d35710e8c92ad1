//! A cluster whose nodes are started by a shell script, which a test can add lines to.

use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use log_replica::blocking::Client;
use log_replica::{ClientOptions, Offset};
use serde_json::Value;
use tempfile::TempDir;
use tidelog_testkit::{Cluster as Processes, PATIENCE};

pub fn program() -> String {
    std::env::var("TIDELOG_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_tidelog").into())
}

pub fn attempt(arguments: &[&str], input: &[u8]) -> Output {
    let mut command = Command::new(program());
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}

#[track_caller]
pub fn run(arguments: &[&str], input: &[u8]) -> String {
    let output = attempt(arguments, input);
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// One line of so many bytes, with its end.
pub fn line(bytes: usize) -> Vec<u8> {
    [vec![b'x'; bytes], vec![b'\n']].concat()
}

pub struct Cluster {
    processes: Processes,
    scripts: TempDir,
}

impl Deref for Cluster {
    type Target = Processes;

    fn deref(&self) -> &Processes {
        &self.processes
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Processes {
        &mut self.processes
    }
}

impl Cluster {
    pub fn plan(size: u64, proxied: bool, flags: &[&str]) -> Self {
        let scripts = TempDir::new().unwrap();
        let (script, lines) = (scripts.path().join("tidelog"), scripts.path().join("lines"));
        let text = format!("#!/bin/sh\nid=$4\n. {lines:?}\nexec {:?} \"$@\" $flags\n", program());
        // A child that another test is starting would inherit a file that this process has open for
        // writing, and such a file cannot be run.
        let install = "printf %s \"$1\" > \"$0\" && chmod +x \"$0\"";
        assert!(
            Command::new("sh")
                .args(["-c", install])
                .arg(&script)
                .arg(text)
                .status()
                .unwrap()
                .success()
        );
        let settings = scripts.path().join("node.toml");
        std::fs::write(&settings, "clean_interval = '10ms'").unwrap();
        let flags = [flags, &["--config", settings.to_str().unwrap()]].concat();
        let cluster = Self { processes: Processes::new(script, size, proxied, &flags), scripts };
        cluster.before_start("");
        cluster
    }

    /// Shell lines to run before each node starts. They see its `id`, and may set `flags`.
    pub fn before_start(&self, lines: &str) {
        std::fs::write(self.scripts.path().join("lines"), lines).unwrap();
    }

    /// A line for [`Self::before_start`] that makes the settings of `impair.c` take effect.
    pub fn impairment(&self) -> String {
        let library = self.scripts.path().join("impair.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/operations/impair.c");
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&library);
        assert!(compile.status().unwrap().success());
        format!("export LD_PRELOAD={library:?} SLOW_FLAG={:?}", self.slow_flag())
    }

    pub fn slow_flag(&self) -> PathBuf {
        self.scripts.path().join("slow")
    }

    pub fn started(mut self) -> Self {
        self.start_all();
        self.healthy();
        self
    }

    #[track_caller]
    pub fn healthy(&self) -> Value {
        let arguments = ["status", &self.url(), "--json", "--wait-healthy", "--timeout", "90s"];
        serde_json::from_str(&run(&arguments, b"")).unwrap()
    }

    #[track_caller]
    pub fn leader(&self) -> u64 {
        self.healthy()["leader"].as_u64().unwrap()
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.url(), ClientOptions::new().timeout(PATIENCE)).unwrap()
    }

    /// Where the log starts in each node's own directory.
    pub fn first_offsets(&self) -> Vec<Offset> {
        let first = |id| {
            let stats = run(&["stat", self.dir(id).to_str().unwrap(), "--json"], b"");
            Offset(serde_json::from_str::<Value>(&stats).unwrap()["first_offset"].as_u64().unwrap())
        };
        self.ids().into_iter().map(first).collect()
    }
}
