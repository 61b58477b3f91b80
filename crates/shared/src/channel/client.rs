//! The worker's end of the channel.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Reply, Request, VERSION};
use crate::error::{Context, Error, Result};
use crate::text::duration::brief;

/// Longer than any wait of the agent's own, which has the better report.
const TIMEOUT: Duration = Duration::from_secs(45 * 60);

pub struct Client {
    stream: BufReader<UnixStream>,
    /// Reused, so that reporting a step allocates nothing.
    line: Vec<u8>,
}

impl Client {
    pub fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).and_then(|stream| {
            stream.set_read_timeout(Some(TIMEOUT))?;
            stream.set_write_timeout(Some(TIMEOUT))?;
            Ok(stream)
        });
        let stream =
            stream.or_failed(format_args!("cannot reach the agent at {}", socket.display()))?;
        let mut client = Self { stream: BufReader::new(stream), line: Vec::new() };
        client.ask(&Request::Hello { version: VERSION })?;
        Ok(client)
    }

    pub fn tell(&mut self, request: &Request) -> Result<()> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, request)
            .or_failed("cannot encode a message to the agent")?;
        self.line.push(b'\n');
        self.stream.get_mut().write_all(&self.line).or_failed("lost the agent")
    }

    pub fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.tell(request)?;
        self.line.clear();
        match self.stream.read_until(b'\n', &mut self.line) {
            Ok(0) => Err(Error::failed("the agent closed the channel")),
            Ok(_) => serde_json::from_slice(&self.line).or_failed("cannot read the agent's reply"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(Error::failed(
                format_args!("waited {} for the reply to {request:?}", brief(TIMEOUT)),
            )),
            Err(error) => Err(error).or_failed("lost the agent"),
        }
    }

    pub fn put(&mut self, key: String, value: &impl serde::Serialize) -> Result<()> {
        self.tell(&Request::Put {
            key,
            value: serde_json::to_string(value).or_failed("cannot encode a value")?,
        })
    }

    /// Waits until some rank has put `key`.
    pub fn get<T: serde::de::DeserializeOwned>(&mut self, key: String) -> Result<T> {
        match self.ask(&Request::Get { key })? {
            Reply::Value { value } => {
                serde_json::from_str(&value).or_failed("cannot read another rank's value")
            }
            other => {
                Err(Error::failed(format_args!("asked the agent for a value and got {other:?}")))
            }
        }
    }

    /// A check that fails once the agent has hung up, for waits that are not on the channel.
    pub fn disconnect_check(&self) -> io::Result<impl Fn() -> io::Result<()> + use<>> {
        let socket = self.stream.get_ref().try_clone()?;
        // A hang-up is reported without being asked for.
        Ok(move || {
            match poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) {
                Ok(1..) => Err(io::Error::other("the agent closed the channel")),
                _ => Ok(()),
            }
        })
    }

    /// Whether the agent hangs up within `timeout`, as it does when it ends the job.
    pub fn is_closed_within(&mut self, timeout: Duration) -> bool {
        let _ = self.stream.get_ref().set_read_timeout(Some(timeout));
        let is_closed = match self.stream.fill_buf() {
            Ok(bytes) => bytes.is_empty(),
            Err(error) => ![ErrorKind::WouldBlock, ErrorKind::Interrupted].contains(&error.kind()),
        };
        let _ = self.stream.get_ref().set_read_timeout(Some(TIMEOUT));
        is_closed
    }
}
