//! Clients that stall, or come in crowds, hold up nobody else and use bounded memory.

use std::io::{Read, Write};
use std::net::TcpStream;

use tidelog_testkit::PATIENCE;

use crate::cluster::{Cluster, attempt, line, run};

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes()[..], &crc32fast::hash(body).to_le_bytes(), body].concat()
}

/// A client's connection, once the node has answered its greeting or closed it.
fn greeted(address: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE / 30)).unwrap();
    let _ = socket.write_all(&[b"tidelog\0\x01\0", &frame(&[0, 0])[..]].concat());
    let _ = socket.read(&mut [0; 512]);
    socket
}

#[test]
fn a_client_that_freezes_within_a_large_batch_holds_up_no_other_append() {
    let cluster = Cluster::plan(1, false, &[]).started();
    let mut frozen = greeted(cluster.address(1));
    frozen.write_all(&(40u32 << 20).to_le_bytes()).unwrap();
    frozen.write_all(&vec![0; 20 << 20]).unwrap();
    // Well within the half minute after which a connection that stands still is closed.
    for bytes in [10_000, 1_000_000, 15_000_000] {
        run(&["append", &cluster.url(), "--timeout", "15s"], &line(bytes));
    }
}

#[test]
fn hundreds_of_stalled_readers_take_bounded_memory_and_starve_no_other() {
    let cluster = Cluster::plan(1, false, &[]);
    // Otherwise glibc keeps freed blocks of this size for each thread, as many as chance has it.
    cluster.before_start("export MALLOC_MMAP_THRESHOLD_=131072");
    let mut cluster = cluster.started();
    let entries = [line(15_000_000), line(100_000).repeat(100)].concat();
    run(&["append", &cluster.url()], &entries);
    let stall = |from: u8| {
        let mut socket = greeted(cluster.address(1));
        // Each asks for a megabyte from that offset. The socket's buffers hold only a few.
        socket.write_all(&frame(&[1, 2, 1, from, 0x80, 0x80, 0x40, 0]).repeat(8)).unwrap();
        socket
    };
    let _stalled: Vec<_> = (0..200).map(|n| stall(n % 2)).collect();
    assert!(run(&["cat", &cluster.url(), "--timeout", "90s"], b"").as_bytes() == entries);

    let status = format!("/proc/{}/status", cluster.process(1).unwrap().0.id());
    let status = std::fs::read_to_string(status).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_mib = peak.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10;
    assert!(peak_mib < 500, "the node has had {peak_mib} MiB");
}

#[test]
fn clients_beyond_the_limit_of_open_files_are_turned_away_and_the_log_still_rolls() {
    let cluster = Cluster::plan(1, false, &["--segment-bytes", "16KiB"]);
    cluster.before_start("ulimit -n 128");
    let mut cluster = cluster.started();
    let client = cluster.client();
    client.append(b"first").unwrap();
    let crowd: Vec<_> = (0..130).map(|_| greeted(cluster.address(1))).collect();
    for _ in 0..100 {
        client.append(&[0; 10_000]).unwrap();
    }
    let refused = attempt(&["append", &cluster.url(), "--timeout", "2s"], b"late\n");
    let message = String::from_utf8_lossy(&refused.stderr);
    assert!(message.contains("128 open files"), "{message}");
    drop(crowd);
    run(&["append", &cluster.url()], b"later\n");
    assert_eq!(cluster.process(1).unwrap().ended(), None);
}
