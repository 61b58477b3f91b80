//! Work that blocks runs on a thread, and its result wakes the loop.

use std::io;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use ddpl_shared::channel::store::StoreRequest;
use ddpl_shared::error::Result;
use mio::{Registry, Waker};

use super::poll_source::PollSource;
use crate::job::{agent, leader};
use crate::performance::sample::Sample;

pub enum BackgroundResult {
    Connected(Result<TcpStream>),
    ForLeader(leader::LeaderInput),
    ForAgent(agent::AgentInput),
    Warning(String),
    /// `--on-checkpoint` has failed, as this says.
    CommandFailed(String),
    Sampled(Sample),
    /// It comes with the connection on which to answer.
    StoreRequest(StoreRequest, UnixStream),
}

/// Looks at the shared disk where there is no loop to wake. Returns nothing if it takes too long.
pub fn within<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, result) = channel();
    std::thread::Builder::new().spawn(move || sender.send(work())).ok()?;
    result.recv_timeout(timeout).ok()
}

#[derive(Clone)]
pub struct BackgroundTasks {
    waker: Arc<Waker>,
    sender: Sender<BackgroundResult>,
}

impl BackgroundTasks {
    /// Also returns where the results arrive.
    pub fn new(registry: &Registry) -> io::Result<(Self, Receiver<BackgroundResult>)> {
        let (sender, results) = channel();
        let waker = Arc::new(Waker::new(registry, PollSource::Threads.token(0))?);
        Ok((Self { waker, sender }, results))
    }

    /// `work` keeps its own deadline.
    pub fn spawn(
        &self,
        work: impl FnOnce() -> BackgroundResult + Send + 'static,
    ) -> io::Result<()> {
        let this = self.clone();
        std::thread::Builder::new().spawn(move || this.send(work())).map(drop)
    }

    pub fn send(&self, result: BackgroundResult) {
        // Either fails only when the loop has ended.
        let _ = self.sender.send(result);
        let _ = self.waker.wake();
    }
}
