//! Names for the things that the loop polls.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Signals,
    Threads,
    /// A follower's connection to the leader.
    Leader,
    /// The leader's control port.
    Door,
    /// A connection to that port.
    Peer(usize),
    Worker(usize, Part),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Keeper,
    Stdout,
    Stderr,
    ChannelDoor,
    Channel,
}

const SINGLES: [Source; 4] = [Source::Signals, Source::Threads, Source::Leader, Source::Door];
const PARTS: [Part; 5] =
    [Part::Keeper, Part::Stdout, Part::Stderr, Part::ChannelDoor, Part::Channel];
const KINDS: usize = 2 + PARTS.len();

impl From<Source> for mio::Token {
    fn from(source: Source) -> Self {
        let (index, kind) = match source {
            Source::Signals => (0, 0),
            Source::Threads => (1, 0),
            Source::Leader => (2, 0),
            Source::Door => (3, 0),
            Source::Peer(peer) => (peer, 1),
            Source::Worker(worker, part) => (worker, 2 + part as usize),
        };
        Self(index * KINDS + kind)
    }
}

impl From<mio::Token> for Source {
    fn from(mio::Token(token): mio::Token) -> Self {
        match (token / KINDS, token % KINDS) {
            (index, 0) => SINGLES[index],
            (peer, 1) => Self::Peer(peer),
            (worker, kind) => Self::Worker(worker, PARTS[kind - 2]),
        }
    }
}
