//! What a refusal or a repeated request may and may not leave behind.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use log_replica::blocking::Client;
use log_replica::{Batch, ErrorKind, Offset, Producer};

use crate::harness::{Cluster, connect, copy_files, fill, options, values};
use crate::wire::{PREAMBLE, ask, dial, frame, greet, receive, receive_greeting};

fn numbered(id: u64, sequence: u64, value: &str) -> Batch {
    let mut batch = Batch::new();
    batch.push(value);
    batch.set_producer(Producer { id, sequence });
    batch
}

#[test]
fn a_late_request_at_a_former_leader_does_not_move_a_cursor_back() {
    let cluster = Cluster::running(3, &[]);
    let client = cluster.client();
    fill(&client, 0..5, 1);
    let cursor = client.cursor("c").unwrap();
    cursor.commit(5).unwrap();

    // An earlier commit of offset 0, which the client has long since repeated elsewhere.
    let follower = cluster.follower();
    let mut socket = dial(&cluster.peers[&follower]);
    greet(&mut socket);
    assert_eq!(ask(&mut socket, &[1, 13, 1, b'c', 0, 1, 0]), [1, 1, 0], "not the leader");
    assert_eq!(cursor.offset().unwrap(), Some(Offset(5)));
}

/// Leaves its first append in doubt, and finds the repeat too large, as a successor with a lower
/// limit would.
fn play_leader(mut socket: TcpStream, was_asked: &AtomicBool) -> io::Result<()> {
    receive_greeting(&mut socket)?;
    socket.write_all(&[PREAMBLE, &frame(&[0, 0])].concat())?;
    loop {
        let request = receive(&mut socket)?;
        let (number, request): (u64, _) = postcard::take_from_bytes(&request).unwrap();
        let answer = match request[0] {
            0 => {
                let limits = r#"{"entry_bytes":127,"batch_bytes":127,"key_bytes":127}"#;
                postcard::to_stdvec(&([0u8, 1, 0, 1, 1, 1, 0], limits, 0u8)).unwrap()
            }
            _ if was_asked.swap(true, Ordering::Relaxed) => {
                vec![1, 2, ErrorKind::TooLarge.code(), 0]
            }
            _ => vec![1, 2, ErrorKind::OutcomeUnknown.code(), 0],
        };
        socket.write_all(&frame(&[postcard::to_stdvec(&number).unwrap(), answer].concat()))?;
    }
}

#[test]
fn a_numbered_batch_in_doubt_is_not_reported_as_unstored() {
    static WAS_ASKED: AtomicBool = AtomicBool::new(false);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            std::thread::spawn(|| play_leader(socket, &WAS_ASKED));
        }
    });
    let client = connect(&address);
    let outcome = |sequence| client.append_batch(&numbered(7, sequence, "a")).unwrap_err().kind();
    assert_eq!([outcome(0), outcome(1)], [ErrorKind::OutcomeUnknown, ErrorKind::TooLarge]);
}

#[test]
fn stopping_on_an_error_holds_across_producers() {
    let mut cluster = Cluster::plan(1, &[]);
    let client = Client::unconnected(&cluster.url(), options().stop_on_error(true)).unwrap();
    let batches = [numbered(1, 0, "first"), numbered(1, 9, "skips"), numbered(2, 0, "behind")];
    let tickets = batches.map(|batch| client.submit_batch(&batch).unwrap());
    cluster.start(1);
    assert_eq!(tickets.map(|ticket| ticket.wait().is_ok()), [true, false, false]);
    assert_eq!(values(&cluster.client()), ["first"]);
}

#[test]
fn a_client_that_has_outlived_its_runtime_fails_rather_than_waits() {
    let cluster = Cluster::running(1, &[]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = runtime.block_on(log_replica::Client::connect(&cluster.url(), options())).unwrap();
    drop(runtime);
    assert_eq!(Client::from(client).submit("a").unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_log_that_was_written_on_outside_the_cluster_is_never_admitted_and_left_whole() {
    // After the trim and a restart, the leader no longer remembers the epoch that they share.
    for trimmed in [0, 30] {
        let mut cluster = Cluster::plan(1, &[]);
        let outside = log_segment::Log::open(cluster.dir(2)).unwrap();
        (0..10).for_each(|_| _ = outside.append(b"shared").unwrap());
        copy_files(&cluster.dir(2), &cluster.dir(1));
        (0..90).for_each(|_| _ = outside.submit(b"foreign").unwrap());
        outside.close().unwrap();
        cluster.start(1);
        fill(&cluster.client(), 10..50, 1);
        cluster.client().trim_before(trimmed).unwrap();
        cluster.kill(1);
        cluster.start(1);

        let client = cluster.client();
        cluster.peers.insert(2, tidelog_testkit::free_address());
        client.add_member(2, &cluster.peers[&2]).unwrap();
        cluster.start(2);
        let node = cluster.nodes.remove(&2).unwrap();
        let is_voter = |status: log_replica::Status| status.role == log_replica::Role::Follower;
        tidelog_testkit::wait_until("it stops or is let in", || {
            node.status().map_or(true, is_voter)
        });
        assert_eq!(
            client.status().unwrap().replicas[1].behind.as_deref(),
            Some("it has not joined yet")
        );
        assert_eq!(node.stopped().unwrap_err().kind(), ErrorKind::Forked);
        assert_eq!(cluster.copy(2, 100).unwrap()[99], "foreign");
    }
}
