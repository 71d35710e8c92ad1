//! Version 1 of the wire format, spelled out so that a change to it shows.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};

use tidelog_testkit::PATIENCE;

pub const PREAMBLE: &[u8] = b"tidelog\0\x01\0";

pub fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes()[..], &crc32fast::hash(body).to_le_bytes(), body].concat()
}

pub fn client_greeting() -> Vec<u8> {
    [PREAMBLE, &frame(&[0, 0])].concat()
}

pub fn dial(address: impl ToSocketAddrs) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// The body of the next frame.
pub fn receive(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut header = [0; 8];
    socket.read_exact(&mut header)?;
    let mut body = vec![0; u32::from_le_bytes(header[..4].try_into().unwrap()) as usize];
    socket.read_exact(&mut body)?;
    assert_eq!(frame(&body)[..8], header);
    Ok(body)
}

/// The body of the other side's greeting.
pub fn receive_greeting(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut preamble = [0; PREAMBLE.len()];
    socket.read_exact(&mut preamble)?;
    assert_eq!(preamble, PREAMBLE);
    receive(socket)
}

/// Sends a client's greeting, and returns the body of the node's.
pub fn greet(socket: &mut TcpStream) -> Vec<u8> {
    socket.write_all(&client_greeting()).unwrap();
    receive_greeting(socket).unwrap()
}

pub fn ask(socket: &mut TcpStream, body: &[u8]) -> Vec<u8> {
    socket.write_all(&frame(body)).unwrap();
    receive(socket).unwrap()
}
