//! JSON lines over a socket that never blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use mio::{Interest, Registry, Token};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// This limit is for ddpl's own processes. A report is short, but escaping can swell a
/// worker's line.
const MAX_LINE_BYTES: usize = 4 << 20;
/// A peer that leaves this much unread has stopped reading.
const MAX_UNSENT_BYTES: usize = 32 << 20;

pub struct JsonSocket<S> {
    stream: S,
    max_line_bytes: usize,
    received: Vec<u8>,
    /// The start of the last line that was invalid.
    pub invalid_line: Vec<u8>,
    /// The rest of a line that is too long is being dropped.
    is_skipping: bool,
    unsent: VecDeque<u8>,
}

#[derive(Debug, PartialEq)]
pub enum Incoming<T> {
    Message(T),
    Invalid(String),
    Closed,
}

/// Sends `message` as one line, and these descriptors with it. Returns what is left of the line.
pub fn send_with_files(
    socket: impl AsFd,
    message: &impl Serialize,
    files: &[RawFd],
) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    let (socket, rights) = (socket.as_fd().as_raw_fd(), [ControlMessage::ScmRights(files)]);
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    let sent = sendmsg::<()>(socket, &[IoSlice::new(&line)], &rights, flags, None)?;
    Ok(line.split_off(sent))
}

impl<S: Read + Write + mio::event::Source> JsonSocket<S> {
    pub fn new(mut stream: S, registry: &Registry, token: Token) -> io::Result<Self> {
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        let (received, invalid_line, is_skipping, unsent) = Default::default();
        let max_line_bytes = MAX_LINE_BYTES;
        Ok(Self { stream, max_line_bytes, received, invalid_line, is_skipping, unsent })
    }

    pub fn with_max_line(self, max_line_bytes: usize) -> Self {
        Self { max_line_bytes, ..self }
    }

    pub fn stream(&self) -> &S {
        &self.stream
    }

    /// A failure to send shows as [`Incoming::Closed`] on the reading side.
    pub fn send(&mut self, message: &impl Serialize) {
        if self.unsent.len() < MAX_UNSENT_BYTES
            && serde_json::to_writer(&mut self.unsent, message).is_ok()
        {
            self.send_bytes(b"\n");
        }
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.unsent.extend(bytes);
        self.flush();
    }

    fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match self.stream.write(self.unsent.make_contiguous()) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.unsent.clear(),
            }
        }
    }

    /// Reads once: `Some(false)` at the end of the stream, `None` if there is nothing yet.
    fn fill(&mut self) -> Option<bool> {
        let mut chunk = [0; 4096];
        match self.stream.read(&mut chunk) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Ok(0) | Err(_) => Some(false),
            Ok(len) => {
                self.received.extend_from_slice(&chunk[..len]);
                Some(true)
            }
        }
    }

    /// Also sends what is left. Call until it returns nothing: the poll says only when more has come.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<Incoming<T>> {
        self.flush();
        let mut searched = 0;
        loop {
            let newline = self.received[searched..].iter().position(|&byte| byte == b'\n');
            let end = newline.map(|at| searched + at);
            let taken = end.map_or(self.received.len(), |end| end + 1);
            if self.is_skipping {
                self.received.drain(..taken);
                (self.is_skipping, searched) = (end.is_none(), 0);
                if end.is_some() {
                    continue;
                }
            } else if end.unwrap_or(taken) > self.max_line_bytes {
                self.invalid_line = self.received.drain(..taken).collect();
                self.is_skipping = end.is_none();
                let why =
                    format!("it is longer than the limit of {} KiB", self.max_line_bytes >> 10);
                return Some(Incoming::Invalid(why));
            } else if let Some(end) = end {
                let line = &self.received[..end];
                let invalid = |why| {
                    self.invalid_line = line.into();
                    Incoming::Invalid(format!("{why}, in {:.200}", String::from_utf8_lossy(line)))
                };
                let incoming = serde_json::from_slice(line).map_or_else(invalid, Incoming::Message);
                self.received.drain(..taken);
                return Some(incoming);
            }
            searched = self.received.len();
            if !self.fill()? {
                return Some(Incoming::Closed);
            }
        }
    }

    /// A handshake reads with this, so that nothing from a stranger is parsed.
    pub fn receive_bytes<const N: usize>(&mut self) -> Option<Incoming<[u8; N]>> {
        loop {
            if let Some(&bytes) = self.received.first_chunk() {
                self.received.drain(..N);
                return Some(Incoming::Message(bytes));
            }
            if !self.fill()? {
                return Some(Incoming::Closed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use mio::Poll;
    use mio::net::UnixStream;

    use super::*;
    use ddpl_shared::channel::Request;

    /// What a link makes of `bytes` that arrive in random pieces, up to the first thing that is wrong.
    fn deliver(bytes: &[u8], dice: &mut fastrand::Rng) -> Vec<Incoming<Request>> {
        let ((mut near, far), poll) = (UnixStream::pair().unwrap(), Poll::new().unwrap());
        let mut link =
            JsonSocket::new(far, poll.registry(), Token(0)).unwrap().with_max_line(1 << 14);
        let (mut rest, mut all) = (bytes, Vec::new());
        while !rest.is_empty() {
            let longest = dice.choice([3, 100, 9000]).unwrap().min(rest.len());
            near.write_all(rest.split_off(..dice.usize(1..=longest)).unwrap()).unwrap();
            while let Some(incoming) = link.receive() {
                all.push(incoming);
                if !matches!(all.last(), Some(Incoming::Message(_))) {
                    return all;
                }
            }
        }
        all
    }

    #[test]
    fn messages_survive_any_split_and_damage_reaches_no_earlier_one() {
        for seed in 0..300 {
            let dice = &mut fastrand::Rng::with_seed(seed);
            let mut text = |most| -> String {
                let count = dice.usize(..most);
                (0..count)
                    .map(|_| dice.choice(['a', '\n', '"', '\\', 'é', '\0']).unwrap())
                    .collect()
            };
            let reports =
                Vec::from_iter((0..8).map(|_| Request::Put { key: text(9), value: text(2000) }));
            let lines = reports.iter().map(|report| format!("{}\n", serde_json::json!(report)));
            let mut bytes = String::from_iter(lines).into_bytes();
            let sent = Vec::from_iter(reports.into_iter().map(Incoming::Message));
            assert_eq!(deliver(&bytes, dice), sent, "seed {seed}");

            let at = dice.usize(..bytes.len());
            let whole = bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
            let (junk, is_too_long) = (dice.u8(b' '..), dice.bool());
            bytes.splice(at..=at, vec![junk; if is_too_long { 1 << 15 } else { 1 }]);
            let received = deliver(&bytes, dice);
            assert_eq!(received[..whole], sent[..whole], "seed {seed}");
            assert!(!is_too_long || matches!(received[whole], Incoming::Invalid(_)), "seed {seed}");
        }
    }
}
