//! Runs the command in a directory of its own.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::PathBuf;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use serde_json::Value;
use tidelog_testkit::Process;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_tidelog");

pub struct Shell(pub tempfile::TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub out: Vec<u8>,
    pub err: String,
}

/// A command that is still running, with pipes at both ends.
pub struct Running {
    pub process: Process,
    pub input: ChildStdin,
    pub output: Lines<BufReader<ChildStdout>>,
}

impl Running {
    pub fn line(&mut self) -> String {
        self.output.next().expect("it ended").unwrap()
    }
}

/// The lines `line 0`, `line 1` and so on.
pub fn lines(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("line {number}\n")).collect()
}

impl Shell {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With `count` lines in the directory `log`, in segments of 4 KiB.
    pub fn with_log(count: u64) -> Self {
        let shell = Self::new();
        assert_eq!(shell.feed("append log --segment-bytes 4KiB", lines(0..count)).code, 0);
        shell
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(line.split(' ')).current_dir(&self.0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn start(&self, line: &str) -> Running {
        let mut process = Process::spawn(&mut self.command(line));
        let (input, output) = (process.0.stdin.take().unwrap(), process.0.stdout.take().unwrap());
        Running { process, input, output: BufReader::new(output).lines() }
    }

    pub fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Outcome {
        let (mut child, input) = (self.command(line).spawn().unwrap(), input.as_ref());
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            // The command may stop reading at a bad line.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        });
        let err = String::from_utf8(output.stderr).unwrap();
        Outcome { code: output.status.code().unwrap(), out: output.stdout, err }
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let outcome = self.feed(line, "");
        assert_eq!(outcome.code, 0, "{line}: {}", outcome.err);
        String::from_utf8(outcome.out).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, line: &str, code: i32, cause: &str) -> Outcome {
        let outcome = self.feed(line, "");
        assert!(
            outcome.code == code && outcome.err.contains(cause),
            "{line}: {} {}",
            outcome.code,
            outcome.err
        );
        outcome
    }

    pub fn stat(&self) -> Value {
        serde_json::from_str(&self.ok("stat log --json")).unwrap()
    }
}
