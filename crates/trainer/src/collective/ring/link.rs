//! The way from one rank to the next: shared memory within a node, and otherwise TCP.
//!
//! A link through memory keeps its socket. A byte on that wakes a rank that has gone to sleep, and its
//! end tells that the peer has died.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{hint, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use super::pipe::Pipe;

const TIMEOUT_MINUTES: i32 = 30;
/// Longer than it takes to wake a process. Otherwise two ranks would put each other to sleep in turn.
const SPINNING_TIME: Duration = Duration::from_micros(200);
const MAX_SOCKET_WRITE: usize = 256 << 10;

/// One end of a link. Only `wait` blocks, so that a rank can send and receive by turns.
pub struct Link {
    peer: usize,
    socket: TcpStream,
    pipe: Option<Pipe>,
}

impl Link {
    pub fn new(peer: usize, socket: TcpStream, pipe: Option<Pipe>) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self { peer, socket, pipe })
    }

    pub fn is_shared_memory(&self) -> bool {
        self.pipe.is_some()
    }

    /// Sends what it can, and takes that off `bytes`. Returns how much it was.
    pub fn send(&mut self, bytes: &mut &[u8]) -> io::Result<usize> {
        let sent = match &mut self.pipe {
            _ if bytes.is_empty() => return Ok(0),
            Some(pipe) => pipe.write(bytes),
            None => {
                self.outcome((&self.socket).write(&bytes[..bytes.len().min(MAX_SOCKET_WRITE)]))?
            }
        };
        *bytes = &bytes[sent..];
        self.wake_peer(sent);
        Ok(sent)
    }

    pub fn receive(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let received = match &mut self.pipe {
            Some(pipe) => pipe.read(bytes),
            None => self.outcome((&self.socket).read(bytes))?,
        };
        self.wake_peer(received);
        Ok(received)
    }

    fn wake_peer(&self, moved: usize) {
        if moved > 0 && self.pipe.as_ref().is_some_and(Pipe::must_wake_peer) {
            // If the peer is gone, the next wait says so.
            let _ = (&self.socket).write(&[0]);
        }
    }

    /// How many bytes moved through the socket.
    fn outcome(&self, result: io::Result<usize>) -> io::Result<usize> {
        match result {
            Ok(0) => Err(io::Error::other(format!("rank {} closed its connection", self.peer))),
            Ok(bytes) => Ok(bytes),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Ok(0)
            }
            Err(error) => Err(io::Error::other(format!("lost rank {}: {error}", self.peer))),
        }
    }
}

/// Waits until one of the links may be ready to receive (`POLLIN`) or to send (`POLLOUT`). A
/// timeout names the first.
pub fn wait(links: &[(&Link, PollFlags)]) -> io::Result<()> {
    let pipes = || links.iter().filter_map(|(link, _)| Some((link, link.pipe.as_ref()?)));
    let start = Instant::now();
    let is_ready = || pipes().any(|(_, pipe)| pipe.is_ready());
    while pipes().count() == links.len() && start.elapsed() < SPINNING_TIME {
        for _ in 0..64 {
            if is_ready() {
                return Ok(());
            }
            hint::spin_loop();
        }
        // The peer may be waiting for this core.
        thread::yield_now();
    }
    for (_, pipe) in pipes() {
        pipe.set_asleep(true);
    }
    if !is_ready() {
        sleep(links)?;
    }
    for (link, pipe) in pipes() {
        pipe.set_asleep(false);
        let woken = link.outcome((&link.socket).read(&mut [0; 64]));
        // A peer that has finished may have left its last bytes behind.
        if !pipe.is_ready() {
            woken?;
        }
    }
    Ok(())
}

fn sleep(links: &[(&Link, PollFlags)]) -> io::Result<()> {
    let mut sockets = Vec::from_iter(links.iter().map(|&(link, wanted)| {
        PollFd::new(
            link.socket.as_fd(),
            if link.pipe.is_some() { PollFlags::POLLIN } else { wanted },
        )
    }));
    // Minute by minute, so that a suspension of the job counts as one.
    for _ in 0..TIMEOUT_MINUTES {
        match poll(&mut sockets, 60_000_u16) {
            Ok(0) => {}
            Ok(_) | Err(Errno::EINTR) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
    Err(io::Error::other(format!("waited {TIMEOUT_MINUTES} minutes for rank {}", links[0].0.peer)))
}
