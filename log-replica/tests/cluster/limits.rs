//! Bad input on the socket, the limits on connections, and the metrics that show them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use log_replica::blocking::{Client, Node};
use log_replica::{Config, ErrorKind};
use tidelog_testkit::{PATIENCE, free_address, wait_until};

use crate::harness::{Cluster, connect, fill, options, values, with};
use crate::wire::{client_greeting, frame};

/// Sends bytes, and returns all that comes back until the node hangs up.
fn exchange(address: &str, bytes: &[u8]) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let _ = socket.write_all(bytes);
    let mut answer = Vec::new();
    let ended = socket.read_to_end(&mut answer).map_err(|cause| cause.kind());
    assert_ne!(ended, Err(std::io::ErrorKind::WouldBlock), "the node kept the connection open");
    String::from_utf8_lossy(&answer).into_owned()
}

fn get(node: &Node, path: &str) -> String {
    exchange(
        &node.metrics_address().unwrap().to_string(),
        format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes(),
    )
}

fn metric(node: &Node, name: &str) -> f64 {
    let page = get(node, "/metrics");
    let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("{name} is not in {page}")).parse().unwrap()
}

#[test]
fn garbage_on_the_socket_is_answered_with_its_cause_and_harms_nothing() {
    let cluster = Cluster::running(1, &[("metrics", "127.0.0.1:0")]);
    let (address, client) = (&cluster.peers[&1], cluster.client());
    let expected = fill(&client, 0..10, 1);
    assert!(exchange(address, b"GET / HTTP/1.1\r\n\r\n").contains("does not speak tidelog"));
    assert!(exchange(address, b"tidelog\0\x09\0").contains("wire version 9"));
    assert!(exchange(address, b"tidelog\0\x01\0\xff\xff\xff\xffAAAA").contains("over the limit"));
    for after_greeting in [
        vec![0xff; 64],
        frame(&[1, 200, 200]),
        frame(&[1, 0, 0, 0]),
        vec![1, 0, 0, 0, 0, 0, 0, 0, 0],
    ] {
        exchange(address, &[client_greeting(), after_greeting].concat());
    }
    wait_until("all are counted", || {
        metric(&cluster.nodes[&1], "tidelog_rejected_connections_total") == 7.0
    });
    assert_eq!(values(&client), expected);
}

#[test]
fn a_client_names_a_server_that_is_missing_or_is_no_node() {
    let address = free_address();
    let url = format!("tidelog://{address}");
    let error = Client::connect(&url, options().timeout(Duration::from_secs(1))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(&address), "{error}");

    let listener = TcpListener::bind(&address).unwrap();
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(b"220 ready\x1b[2J\r\n").unwrap();
        let _ = socket.read_to_end(&mut Vec::new());
    });
    let error = Client::connect(&url, options()).unwrap_err();
    assert!(error.to_string().contains("does not speak tidelog"), "{error}");
    server.join().unwrap();
}

#[test]
fn a_port_or_a_directory_in_use_is_named_and_its_owner_goes_on() {
    let cluster = Cluster::running(1, &[]);
    let error = Node::serve(Config::new(cluster.dir(2)).listen(&cluster.peers[&1])).unwrap_err();
    assert!(
        error.to_string().contains(&format!("cannot listen on {}", cluster.peers[&1])),
        "{error}"
    );
    let error = Node::serve(Config::new(cluster.dir(1)).listen(free_address())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Locked);
    cluster.client().append("still served").unwrap();
}

#[test]
fn idle_handshakes_are_dropped_and_keep_nobody_out() {
    let cluster = Cluster::running(1, &[("max_handshakes", "4"), ("handshake_timeout", "10m")]);
    let idle: Vec<_> = (0..20).map(|_| TcpStream::connect(&cluster.peers[&1]).unwrap()).collect();
    cluster.client().append("served").unwrap();
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);

    let cluster = Cluster::running(1, &[("handshake_timeout", "200ms")]);
    assert_eq!(exchange(&cluster.peers[&1], b"tide"), "");
}

#[test]
fn clients_past_the_limit_are_turned_away_and_peers_are_not() {
    let mut cluster = Cluster::plan(2, &[("max_connections", "1")]);
    cluster.start(1);
    let seated = connect(&cluster.peers[&1]);
    assert!(exchange(&cluster.peers[&1], &client_greeting()).contains("max_connections"));
    cluster.start(2);
    wait_until("the peers have formed a cluster", || cluster.nodes[&1].status().unwrap().ready);
    drop(seated);
    connect(&cluster.peers[&1]);
}

#[test]
fn a_client_that_floods_and_never_reads_is_held_back_while_others_are_served() {
    let cluster = Cluster::running(1, &[("metrics", "127.0.0.1:0"), ("in_flight_bytes", "1MiB")]);
    let client = cluster.client();
    fill(&client, 0..200, 10_000);

    // Each of these asks for a megabyte from the first offset.
    let reads = frame(&[1, 2, 0, 0x80, 0x80, 0x40, 0]).repeat(1000);
    let mut flood = TcpStream::connect(&cluster.peers[&1]).unwrap();
    flood.write_all(&client_greeting()).unwrap();
    flood.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let mut sent = 0;
    let stopped = loop {
        match flood.write_all(&reads) {
            Ok(()) => sent += reads.len(),
            Err(cause) => break cause.kind(),
        }
        assert!(sent < 64 << 20, "the node goes on taking requests that it cannot answer");
    };
    assert_eq!(stopped, std::io::ErrorKind::WouldBlock);

    let value = vec![0; 100_000];
    for _ in 0..200 {
        client.submit(&value).unwrap();
    }
    client.sync().unwrap();
    assert_eq!(client.read(..).unwrap().count(), 400);
}

#[test]
fn a_full_queue_makes_submit_wait() {
    let mut cluster = Cluster::plan(1, &[]);
    let client = Client::unconnected(&cluster.url(), options().queue_bytes(10_000)).unwrap();
    let value = vec![0; 6000];
    client.submit(&value).unwrap();
    let second = client.as_async().submit(&value);
    assert!(log_replica::blocking::wait_timeout(second, Duration::from_millis(50)).is_none());
    cluster.start(1);
    assert_eq!(client.append(&value).unwrap().0, 1);
}

#[test]
fn probes_and_metrics_follow_the_cluster() {
    let mut cluster =
        Cluster::custom(3, |_, config| Node::serve(with(config, &[("metrics", "127.0.0.1:0")])));
    cluster.start(1);
    assert!(get(&cluster.nodes[&1], "/livez").starts_with("HTTP/1.1 200"));
    assert!(get(&cluster.nodes[&1], "/readyz").starts_with("HTTP/1.1 503"));
    assert!(get(&cluster.nodes[&1], "/other").starts_with("HTTP/1.1 404"));
    cluster.start(2);
    cluster.start(3);
    cluster.settle();
    wait_until("it is ready", || get(&cluster.nodes[&1], "/readyz").starts_with("HTTP/1.1 200"));

    let behind = cluster.follower();
    cluster.kill(behind);
    fill(&cluster.client(), 0..7, 1);
    let leader = &cluster.nodes[&cluster.leader()];
    assert_eq!(metric(leader, "tidelog_high_watermark"), 7.0);
    assert_eq!(
        metric(leader, &format!("tidelog_replica_lag_entries{{replica=\"{behind}\"}}")),
        7.0
    );
    assert_eq!(metric(leader, "tidelog_repairs_total"), 0.0);
    for counted in ["elections_total", "sync_seconds_count", "commit_seconds_count"] {
        assert!(
            cluster.nodes.values().any(|node| metric(node, &format!("tidelog_{counted}")) >= 1.0)
        );
    }
}
