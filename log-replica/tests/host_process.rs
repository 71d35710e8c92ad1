//! What a C or Python host needs of the library: its signals left alone, safety after `fork`, and
//! nothing left behind. These touch the whole process, so they run one after another in one test.

#![cfg(all(feature = "net", target_os = "linux"))]
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{IoSlice, Read, Write};
use std::sync::Arc;

use log_replica::blocking::{Client, Node};
use log_replica::coordinator::{Coordinator, MemoryCoordinator, Reply, Swap, Versioned};
use log_replica::{ApplyError, ClientOptions, Config, ErrorKind, Offset, Snapshot, StateMachine};
use log_segment::{Bytes, Entry};
use tidelog_testkit::wait_until;

fn start(dir: &std::path::Path) -> (Node, Client) {
    let node = Node::serve(Config::new(dir).listen("127.0.0.1:0")).unwrap();
    let client = Client::connect(&format!("tidelog://{}", node.address()), ClientOptions::new());
    (node, client.unwrap())
}

/// Writes to a dead peer, on the thread that does all of a node's writing to sockets.
#[derive(Debug, Default)]
struct WritesToDeadPeer(MemoryCoordinator);

impl Coordinator for WritesToDeadPeer {
    fn read<'a>(&'a self, name: &'a str) -> Reply<'a, Versioned> {
        let (reader, mut writer) = std::io::pipe().unwrap();
        drop(reader);
        assert!(writer.write_vectored(&[IoSlice::new(b"x")]).is_err());
        self.0.read(name)
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Reply<'a, Vec<(String, Versioned)>> {
        self.0.list(prefix)
    }

    fn swap<'a>(&'a self, name: &'a str, expected: u64, value: Option<Bytes>) -> Reply<'a, Swap> {
        self.0.swap(name, expected, value)
    }

    fn watch<'a>(&'a self, name: &'a str, seen: u64) -> Reply<'a, Versioned> {
        self.0.watch(name, seen)
    }
}

fn a_dead_peer_raises_no_sigpipe() {
    // SAFETY: this sets a signal's action to the default, which is what a C program has.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let dir = tempfile::tempdir().unwrap();
    let config = Config::new(dir.path()).listen("127.0.0.1:0");
    let node = Node::serve(config.coordinator(Arc::new(WritesToDeadPeer::default()))).unwrap();
    assert_eq!(node.client().cursor("any").unwrap().offset().unwrap(), None);
}

fn a_forked_child_is_refused_and_disturbs_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let (node, client) = start(dir.path());
    client.append("before").unwrap();
    let (mut reader, ticket) = (client.read(..).unwrap(), client.submit("pending").unwrap());
    let (mut report, mut reporter) = std::io::pipe().unwrap();
    // SAFETY: the child only calls the handles that are under test, writes to a pipe and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            client.append("child").err(),
            client.stats().err(),
            reader.next().and_then(Result::err),
            ticket.wait().err(),
            node.shutdown().err(),
        ];
        drop((reader, client, node));
        let _ =
            reporter.write_all(&errors.map(|error| error.map_or(0, |error| error.kind().code())));
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(0) };
    }
    drop(reporter);
    let mut codes = Vec::new();
    report.read_to_end(&mut codes).unwrap();
    // SAFETY: the id is that of our own child, and a null status pointer is allowed.
    unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) };
    assert_eq!(codes, [ErrorKind::Forked.code(); 5]);
    assert_eq!(client.append("after").unwrap(), Offset(2));
}

fn no_thread_or_descriptor_is_left_over() {
    let held = || {
        ["task", "fd"].map(|kind| std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count())
    };
    // With its `signal` feature, tokio opens one pair of sockets for the life of the process.
    drop(tokio::runtime::Builder::new_current_thread().enable_all().build());
    let (dir, before) = (tempfile::tempdir().unwrap(), held());
    for round in 0..10 {
        let (node, client) = start(dir.path());
        assert_eq!(client.append("x").unwrap(), Offset(round));
        assert_eq!(node.client().read(..).unwrap().count() as u64, round + 1);
    }
    wait_until("all is given back", || {
        held().iter().zip(before).all(|(now, before)| *now <= before)
    });
}

struct Idle;

impl StateMachine for Idle {
    type Output = ();

    fn apply(&mut self, _: &Entry) -> Result<(), ApplyError> {
        Ok(())
    }

    fn save(&self) -> Result<Snapshot, ApplyError> {
        Ok(Vec::new().into())
    }

    fn restore(&mut self, _: &mut dyn Read) -> Result<(), ApplyError> {
        Ok(())
    }
}

/// The signals that each live thread blocks, by its id and name.
fn signal_masks() -> BTreeMap<(String, String), u64> {
    let mask = |task: std::fs::DirEntry| {
        let status = std::fs::read_to_string(task.path().join("status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        // A thread that is just ending shows zeros for all that concerns signals.
        field("Threads:").filter(|count| *count != "0")?;
        let thread = (field("Pid:")?.to_owned(), field("Name:")?.to_owned());
        Some((thread, u64::from_str_radix(field("SigBlk:")?, 16).unwrap()))
    };
    std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(mask).collect()
}

fn every_thread_of_ours_blocks_the_hosts_signals() {
    let (dir, hosts) = (tempfile::tempdir().unwrap(), signal_masks());
    let node = Node::start(Config::new(dir.path()).listen("127.0.0.1:0"), Idle).unwrap();
    let client = Client::connect(&format!("tidelog://{}", node.address()), ClientOptions::new());
    client.as_ref().unwrap().append("x").unwrap();
    node.catch_up().unwrap();
    node.checkpoint().unwrap();

    let mut ours = signal_masks();
    ours.retain(|thread, _| !hosts.contains_key(thread));
    assert!(ours.keys().any(|(_, name)| name == "tidelog-apply"), "{ours:?}");
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGCHLD] {
        assert!(ours.values().all(|mask| mask >> (signal - 1) & 1 == 1), "{signal}: {ours:x?}");
    }
}

#[test]
fn the_library_is_a_good_guest_in_its_host_process() {
    no_thread_or_descriptor_is_left_over();
    every_thread_of_ours_blocks_the_hosts_signals();
    a_forked_child_is_refused_and_disturbs_nothing();
    a_dead_peer_raises_no_sigpipe();
}
