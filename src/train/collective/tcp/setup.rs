//! Forming the ring. Each rank publishes an address and a one-time password on the worker
//! channel, and admits only the connection that presents that password.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::thread;
use std::time::{Duration, Instant};

use super::Ring;
use crate::channel::Client;
use crate::duration::brief;
use crate::error::{Context, Result};

const CONNECT_PATIENCE: Duration = Duration::from_secs(60);
/// The previous rank may be slow to start.
const ACCEPT_PATIENCE: Duration = Duration::from_secs(30 * 60);
const MAX_PENDING: usize = 256;

type Password = [u8; 32];

pub fn connect(channel: &mut Client, rank: usize, ranks: usize, master_addr: &str) -> Result<Ring> {
    let attempt = format!("cannot listen on the network of {master_addr}");
    let listener = address_facing(master_addr)
        .and_then(|ip| TcpListener::bind((ip, 0)))
        .or_failed(&attempt)?;
    let mut password = Password::default();
    getrandom::fill(&mut password).or_failed("cannot make a password")?;
    channel.put(format!("ring/{rank}"), &(listener.local_addr().or_failed(&attempt)?, password))?;

    let following = (rank + 1) % ranks;
    let (address, theirs): (SocketAddr, Password) = channel.get(format!("ring/{following}"))?;
    let next = TcpStream::connect_timeout(&address, CONNECT_PATIENCE)
        .and_then(|mut next| next.write_all(&theirs).map(|()| next))
        .or_failed(format_args!("cannot reach rank {following} at {address}"))?;
    let previous = admit(&listener, password)
        .or_failed(format_args!("no connection from rank {}", (rank + ranks - 1) % ranks))?;
    Ring::new(rank, ranks, next, previous).or_failed("cannot set up the ring")
}

/// This host's address on its route to `host`. Connecting a UDP socket sends nothing.
fn address_facing(host: &str) -> io::Result<IpAddr> {
    let target = (host, 1).to_socket_addrs()?.next().ok_or(ErrorKind::NotFound)?;
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(target)?;
    Ok(socket.local_addr()?.ip())
}

/// Never blocks on one caller, who may be a stranger that says nothing.
fn admit(listener: &TcpListener, password: Password) -> io::Result<TcpStream> {
    let deadline = Instant::now() + ACCEPT_PATIENCE;
    let mut pending = VecDeque::new();
    listener.set_nonblocking(true)?;
    while Instant::now() < deadline {
        match listener.accept() {
            Ok((stream, _)) => {
                stream.set_nonblocking(true)?;
                pending.push_front(stream);
                pending.truncate(MAX_PENDING);
            }
            Err(_) => thread::sleep(Duration::from_millis(2)),
        }
        let mut offered = Password::default();
        let complete = pending
            .iter()
            .position(|stream| stream.peek(&mut offered).is_ok_and(|len| len == password.len()));
        if let Some(mut stream) = complete.and_then(|index| pending.remove(index)) {
            // In constant time.
            let difference = offered.iter().zip(password).fold(0, |bits, (a, b)| bits | a ^ b);
            if difference == 0 {
                stream.read_exact(&mut offered)?;
                return Ok(stream);
            }
        }
    }
    Err(io::Error::other(format!("waited {}", brief(ACCEPT_PATIENCE))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_password_gets_in() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let _callers = [&[][..], &[7; 5], &[8; 32], &[[7; 32], [1; 32]].concat()].map(|bytes| {
            let mut caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            caller.write_all(bytes).unwrap();
            caller
        });
        let mut rest = [0; 32];
        admit(&listener, [7; 32]).unwrap().read_exact(&mut rest).unwrap();
        assert_eq!(rest, [1; 32]);
    }
}
