//! Names for the things that the loop polls.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PollSource {
    Signals,
    Threads,
    /// A follower's connection to the leader.
    Leader,
    /// The leader's control port.
    ControlListener,
    /// A connection to that port.
    Peer(usize),
    Worker(usize, WorkerFd),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerFd {
    Keeper,
    Stdout,
    Stderr,
    ChannelListener,
    Channel,
}

const SINGLES: [PollSource; 4] =
    [PollSource::Signals, PollSource::Threads, PollSource::Leader, PollSource::ControlListener];
const PARTS: [WorkerFd; 5] = [
    WorkerFd::Keeper,
    WorkerFd::Stdout,
    WorkerFd::Stderr,
    WorkerFd::ChannelListener,
    WorkerFd::Channel,
];
const KINDS: usize = 2 + PARTS.len();

impl From<PollSource> for mio::Token {
    fn from(source: PollSource) -> Self {
        let (index, kind) = match source {
            PollSource::Signals => (0, 0),
            PollSource::Threads => (1, 0),
            PollSource::Leader => (2, 0),
            PollSource::ControlListener => (3, 0),
            PollSource::Peer(peer) => (peer, 1),
            PollSource::Worker(worker, part) => (worker, 2 + part as usize),
        };
        Self(index * KINDS + kind)
    }
}

impl From<mio::Token> for PollSource {
    fn from(mio::Token(token): mio::Token) -> Self {
        match (token / KINDS, token % KINDS) {
            (index, 0) => SINGLES[index],
            (peer, 1) => Self::Peer(peer),
            (worker, kind) => Self::Worker(worker, PARTS[kind - 2]),
        }
    }
}
