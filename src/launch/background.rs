//! Work that blocks runs on a thread, and its result wakes the loop.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use mio::{Registry, Waker};

use super::poll_source::PollSource;
use crate::error::Result;
use crate::job::leader;

pub enum BackgroundResult {
    Connected(Result<TcpStream>),
    ForLeader(leader::LeaderInput),
}

pub struct BackgroundTasks {
    waker: Arc<Waker>,
    sender: Sender<BackgroundResult>,
    receiver: Receiver<BackgroundResult>,
}

impl BackgroundTasks {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        let (sender, receiver) = channel();
        Ok(Self {
            waker: Arc::new(Waker::new(registry, PollSource::Threads.token(0))?),
            sender,
            receiver,
        })
    }

    /// `work` keeps its own deadline.
    pub fn spawn(
        &self,
        work: impl FnOnce() -> BackgroundResult + Send + 'static,
    ) -> io::Result<()> {
        let (waker, sender) = (Arc::clone(&self.waker), self.sender.clone());
        let thread = std::thread::Builder::new().spawn(move || {
            // Either fails only when the loop has ended.
            let _ = sender.send(work());
            let _ = waker.wake();
        });
        thread.map(drop)
    }

    pub fn take(&self) -> Option<BackgroundResult> {
        self.receiver.try_recv().ok()
    }
}
