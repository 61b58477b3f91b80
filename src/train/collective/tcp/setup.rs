//! Forming the ring. Each rank publishes an address and a one-time password on the worker
//! channel, and admits only the connection that presents that password.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{Backlog, listen};
use subtle::ConstantTimeEq;

use super::Ring;
use crate::channel::Client;
use crate::duration::brief;
use crate::error::{Context, Result};
use crate::suspend_aware_clock::SuspendAwareClock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// The previous rank may be slow to start.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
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
    // From the start, or strangers could fill the backlog of every rank while each is still calling.
    let doorman = thread::Builder::new().spawn(move || admit(&listener, password));
    let doorman = doorman.or_failed("cannot start a thread")?;

    let following = (rank + 1) % ranks;
    let (address, theirs): (SocketAddr, Password) = channel.get(format!("ring/{following}"))?;
    let next = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)
        .and_then(|mut next| next.write_all(&theirs).map(|()| next))
        .or_failed(format_args!("cannot reach rank {following} at {address}"))?;
    let previous = doorman
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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
    let start = Instant::now();
    let (mut clock, mut pending) = (SuspendAwareClock::new(start), Vec::new());
    listener.set_nonblocking(true)?;
    listen(listener, Backlog::MAXALLOWABLE)?;
    while clock.now() < start + ACCEPT_TIMEOUT {
        let callers = listener.incoming().map_while(Result::ok).take(MAX_PENDING / 4);
        let before = pending.len();
        pending.extend(callers.filter(|stream| stream.set_nonblocking(true).is_ok()));
        if pending.len() == before {
            thread::sleep(Duration::from_millis(1));
        }
        let mut offered = Password::default();
        let is_whole = |stream: &mut TcpStream| {
            stream.peek(&mut Password::default()).is_ok_and(|len| len == password.len())
        };
        for mut stream in pending.extract_if(.., is_whole) {
            let is_read = stream.read_exact(&mut offered).is_ok();
            if is_read && offered.ct_eq(&password).into() {
                return Ok(stream);
            }
        }
        pending.drain(..pending.len().saturating_sub(MAX_PENDING));
    }
    Err(io::Error::other(format!("waited {}", brief(ACCEPT_TIMEOUT))))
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
