//! Work that blocks runs on a thread, and its result wakes the loop.

use std::io;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use ddpl_shared::channel::store::StoreRequest;
use ddpl_shared::error::Result;
use mio::{Registry, Waker};

use super::poll_source::PollSource;
use crate::job::{agent, leader};
use crate::performance::sample::Sample;

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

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
    within_unless(timeout, || false, work)
}

/// Like [`within`], but also gives up when it is interrupted.
pub fn within_unless<T: Send + 'static>(
    timeout: Duration,
    is_interrupted: impl Fn() -> bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let ((sender, result), start) = (channel(), Instant::now());
    std::thread::Builder::new().spawn(move || sender.send(work())).ok()?;
    loop {
        match result.recv_timeout(CHECK_INTERVAL) {
            Err(RecvTimeoutError::Timeout) if start.elapsed() < timeout && !is_interrupted() => {}
            received => return received.ok(),
        }
    }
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
