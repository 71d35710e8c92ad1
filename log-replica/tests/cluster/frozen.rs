//! What this version wrote and said, which every later one must still read and answer. And what a
//! later version writes or says, which this one must refuse. See `tests/frozen/README.md`.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use log_replica::blocking::{Client, Node};
use log_replica::{Batch, Config, ErrorKind, Offset, Producer, Record, Result};
use log_segment::Register;
use log_segment::disk::OsDisk;
use tempfile::TempDir;

use crate::harness::{copy_files, files, options, with};
use crate::shelf::{Shelf, items};
use crate::wire::{PREAMBLE, ask, client_greeting, dial, frame, greet, receive_greeting};

const PRODUCER: Producer = Producer { id: 77, sequence: 3 };

fn start(dir: &Path) -> Result<Node<Shelf>> {
    // The record keeps the address, and with port 0 it is nobody else's.
    let config = Config::new(dir).id(1).peers([(1, "127.0.0.1:0")]);
    Node::start(with(config, &[("timeout", "90s")]), Shelf::default())
}

fn start_copy(of: &Path) -> (Node<Shelf>, TempDir) {
    let dir = TempDir::new().unwrap();
    copy_files(of, dir.path());
    let node = start(dir.path()).unwrap();
    node.catch_up().unwrap();
    (node, dir)
}

fn numbered_batch() -> Batch {
    let mut batch = Batch::new();
    batch.push(Record::new(b"2").key(b"b").headers(&[(b"h", b"v")]).timestamp(1234));
    batch.push(Record::new(b"3").key(b"c"));
    batch.set_producer(PRODUCER);
    batch
}

/// Two epochs, a trim, a producer, a checkpoint with entries after it, and two cursors.
fn write_directory(dir: &Path) {
    let node = start(dir).unwrap();
    node.propose(Record::new(b"0").key(b"trimmed")).unwrap();
    node.propose(Record::new(b"1").key(b"a")).unwrap();
    node.client().append_batch(&numbered_batch()).unwrap();
    node.catch_up().unwrap();
    node.checkpoint().unwrap();
    node.client().trim_before(1).unwrap();
    node.client().cursor("mailer").unwrap().commit(2).unwrap();
    node.shutdown().unwrap();

    let node = start(dir).unwrap();
    node.propose(Record::tombstone(b"a")).unwrap();
    node.propose("no key").unwrap();
    node.client().cursor("indexer").unwrap().commit(6).unwrap();
    node.shutdown().unwrap();
}

fn is_to_be_made(path: &Path) -> bool {
    std::env::var_os("TIDELOG_REWRITE_FROZEN").is_some() && !path.exists()
}

/// The path of a frozen directory. One that is missing is made, if `TIDELOG_REWRITE_FROZEN` is set.
pub fn freeze(name: &str, write: impl FnOnce(&Path)) -> PathBuf {
    let to = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen").join(name);
    if is_to_be_made(&to) {
        let dir = TempDir::new().unwrap();
        write(dir.path());
        copy_files(dir.path(), &to);
        // Only room for a full disk, which a log makes again.
        for name in files(&to).keys().filter(|name| name.ends_with("reserve")) {
            std::fs::remove_file(to.join(name)).unwrap();
        }
    }
    to
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Sends a greeting and each request to a copy of the directory, and writes down both ways.
fn converse(directory: &Path, requests: &[Vec<u8>]) -> String {
    let (node, _dir) = start_copy(directory);
    let mut socket = dial(node.address());
    let welcome = [PREAMBLE, &frame(&greet(&mut socket))].concat();
    let mut text = format!("> {}\n< {}\n", hex(&client_greeting()), hex(&welcome));
    for request in requests {
        let answer = ask(&mut socket, request);
        assert_eq!(answer[1], 0, "the node refuses {request:?}: {answer:?}");
        text += &format!("> {}\n< {}\n", hex(&frame(request)), hex(&frame(&answer)));
    }
    text
}

/// A read of offset 2, an append, the same append again, a confirmed mark, and the cursors.
fn requests() -> Vec<Vec<u8>> {
    let (mut batch, mut bytes) = (numbered_batch(), Vec::new());
    batch.set_producer(Producer { sequence: PRODUCER.sequence + 1, ..PRODUCER });
    batch.to_wire(&mut bytes);
    let append = |number: u8| postcard::to_stdvec(&(number, 1u8, &bytes, 0u8, false)).unwrap();
    vec![vec![1, 2, 1, 2, 1, 3], append(2), append(3), vec![4, 3], vec![5, 12]]
}

fn frozen() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let node = freeze("v1/node", write_directory);
        let exchange = node.with_file_name("exchange.txt");
        if is_to_be_made(&exchange) {
            std::fs::write(exchange, converse(&node, &requests())).unwrap();
        }
        node.parent().unwrap().to_owned()
    })
}

#[test]
fn a_frozen_directory_serves_every_entry_cursor_and_checkpoint() {
    let (node, _dir) = start_copy(&frozen().join("node"));
    let client = node.client();
    let entries: Vec<_> = client.read(..).unwrap().map(Result::unwrap).collect();
    let text = |bytes| str::from_utf8(bytes).unwrap();
    let found: Vec<_> =
        entries.iter().map(|e| (e.offset().0, e.key().map(text), e.value().map(text))).collect();
    let expected = [
        (1, Some("a"), Some("1")),
        (2, Some("b"), Some("2")),
        (3, Some("c"), Some("3")),
        (4, Some("a"), None),
        (5, None, Some("no key")),
    ];
    assert_eq!(found, expected);
    assert_eq!(entries[1].headers().collect::<Vec<_>>(), [(&b"h"[..], &b"v"[..])]);
    assert_eq!(entries[1].timestamp(), 1234);

    assert_eq!(items(&node), ["b=2", "c=3", "trimmed=0"]);
    assert_eq!(node.inspect(|shelf| shelf.applied_here.clone()).unwrap(), [4, 5].map(Offset));
    let cursors = [("indexer".to_owned(), Offset(6)), ("mailer".to_owned(), Offset(2))];
    assert_eq!(client.cursors().unwrap(), cursors);
    assert_eq!(client.append_batch(&numbered_batch()).unwrap(), Offset(2)..Offset(4));
    assert_eq!(client.append("next").unwrap(), Offset(6));
    assert!(node.leadership().epoch.0 >= 3, "an epoch was given out again");
}

#[test]
fn a_frozen_exchange_gets_the_same_answers() {
    let recorded = std::fs::read_to_string(frozen().join("exchange.txt")).unwrap();
    assert_eq!(converse(&frozen().join("node"), &requests()), recorded);
}

#[test]
fn a_directory_of_a_newer_version_is_refused_and_left_as_it_was() {
    let dir = TempDir::new().unwrap();
    copy_files(&frozen().join("node"), dir.path());
    let file = Register::open(Arc::new(OsDisk), dir.path().join("node"), 6 << 10).unwrap();
    let mut state = file.read().unwrap().unwrap();
    state[0] += 1;
    file.write(&state).unwrap();

    let before = files(dir.path());
    for error in [start(dir.path()).unwrap_err(), log_replica::recover(dir.path()).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        let text = error.to_string();
        assert!(text.contains("format 2") && text.contains("upgrade"), "{text}");
    }
    assert!(files(dir.path()) == before, "the files have changed");
}

#[test]
fn a_newer_caller_is_told_which_version_to_fall_back_to() {
    let (node, _dir) = start_copy(&frozen().join("node"));
    let mut socket = dial(node.address());
    socket.write_all(b"tidelog\0\x63\0and whatever follows in that version").unwrap();
    let refusal = receive_greeting(&mut socket).unwrap();
    let text = String::from_utf8_lossy(&refusal);
    assert!(refusal[0] == 1 && text.contains("version 99") && text.contains("upgrade"), "{text}");
    assert_eq!(greet(&mut dial(node.address()))[0], 0);
}

#[test]
fn a_client_names_a_node_that_speaks_only_a_newer_version() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tidelog://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(b"tidelog\0\x63\0").unwrap();
        let _ = socket.read_to_end(&mut Vec::new());
    });
    let text = Client::connect(&url, options()).unwrap_err().to_string();
    assert!(text.contains("wire version 99") && text.contains("upgrade"), "{text}");
    server.join().unwrap();
}
