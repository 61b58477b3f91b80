//! Forming the ring. Each rank publishes an address and a one-time password on the worker
//! channel, and admits only the connection that presents that password. It also offers a pipe,
//! and a byte after the password says whether the caller could open that.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::thread;
use std::time::{Duration, Instant};

use ddpl_shared::channel::Client;
use ddpl_shared::error::{Context, Result};
use ddpl_shared::system::suspend_aware_clock::SuspendAwareClock;
use ddpl_shared::text::duration::brief;
use nix::sys::socket::{Backlog, listen};
use subtle::ConstantTimeEq;

use super::Ring;
use super::link::Link;
use super::pipe::{Pipe, PipeAddress};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// The previous rank may be slow to start.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MAX_PENDING: usize = 256;

type Password = [u8; 32];
type Greeting = [u8; size_of::<Password>() + 1];

pub fn connect(channel: &mut Client, rank: usize, ranks: usize, master_addr: &str) -> Result<Ring> {
    let attempt = format!("cannot listen on the network of {master_addr}");
    let listener = address_facing(master_addr)
        .and_then(|ip| TcpListener::bind((ip, 0)))
        .or_failed(&attempt)?;
    let mut password = Password::default();
    getrandom::fill(&mut password).or_failed("cannot make a password")?;
    let own = listener.local_addr().or_failed(&attempt)?;
    // TCP serves wherever memory cannot be shared.
    let (reader, offer) = Pipe::create().ok().map(|(pipe, at, file)| ((pipe, file), at)).unzip();
    channel.put(format!("ring/{rank}"), &(own, password, offer))?;
    // From the start, or strangers could fill the backlog of every rank while each is still calling.
    let doorman = thread::Builder::new().spawn(move || admit(&listener, password));
    let doorman = doorman.or_failed("cannot start a thread")?;

    let (following, preceding) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let (address, theirs, offer): (SocketAddr, Password, Option<PipeAddress>) =
        channel.get(format!("ring/{following}"))?;
    let writer =
        offer.filter(|_| address.ip() == own.ip()).and_then(|offer| Pipe::open(&offer).ok());
    let greeting = [&theirs[..], &[writer.is_some().into()]].concat();
    let next = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)
        .and_then(|mut next| {
            next.write_all(&greeting).and_then(|()| Link::new(following, next, writer))
        })
        .or_failed(format_args!("cannot reach rank {following} at {address}"))?;
    let previous = doorman
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        .and_then(|(socket, is_shared)| {
            Link::new(preceding, socket, reader.filter(|_| is_shared).map(|(pipe, _)| pipe))
        })
        .or_failed(format_args!("no connection from rank {preceding}"))?;
    Ok(Ring::new(rank, ranks, next, previous))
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
fn admit(listener: &TcpListener, password: Password) -> io::Result<(TcpStream, bool)> {
    let start = Instant::now();
    let mut clock = SuspendAwareClock::new(start);
    let mut pending = Vec::new();
    listener.set_nonblocking(true)?;
    listen(listener, Backlog::MAXALLOWABLE)?;
    while clock.now() < start + ACCEPT_TIMEOUT {
        let callers = listener.incoming().map_while(Result::ok).take(MAX_PENDING / 4);
        let before = pending.len();
        pending.extend(callers.filter(|stream| stream.set_nonblocking(true).is_ok()));
        if pending.len() == before {
            thread::sleep(Duration::from_millis(1));
        }
        let mut greeting: Greeting = [0; _];
        let is_whole = |stream: &mut TcpStream| {
            stream
                .peek(&mut [0; size_of::<Greeting>()])
                .is_ok_and(|len| len == size_of::<Greeting>())
        };
        for mut stream in pending.extract_if(.., is_whole) {
            let is_read = stream.read_exact(&mut greeting).is_ok();
            let [offered @ .., is_shared] = greeting;
            if is_read && offered.ct_eq(&password).into() {
                return Ok((stream, is_shared == 1));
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
        let _callers = [&[][..], &[7; 5], &[8; 33], &[[7; 32], [1; 32]].concat()].map(|bytes| {
            let mut caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            caller.write_all(bytes).unwrap();
            caller
        });
        let mut rest = [0; 31];
        let (mut stream, is_shared) = admit(&listener, [7; 32]).unwrap();
        stream.read_exact(&mut rest).unwrap();
        assert_eq!((is_shared, rest), (true, [1; 31]));
    }
}
