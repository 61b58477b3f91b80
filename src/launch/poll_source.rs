//! Names for the things that the loop polls. A token holds one of these and an index.

use mio::Token;

use self::PollSource::*;

#[derive(Clone, Copy)]
pub enum PollSource {
    Signals,
    Threads,
    /// A follower's connection to the leader, or a keeper's to its agent.
    Parent,
    ControlListener,
    /// A connection to the control port. The index counts them.
    Peer,
    /// For the rest, the index is the worker's.
    Keeper,
    Stdout,
    Stderr,
    Channel,
}

/// They must be in the order of their declaration.
const ALL: [PollSource; 9] =
    [Signals, Threads, Parent, ControlListener, Peer, Keeper, Stdout, Stderr, Channel];

impl PollSource {
    pub const fn token(self, index: usize) -> Token {
        Token(index * ALL.len() + self as usize)
    }

    pub fn of(Token(token): Token) -> (Self, usize) {
        (ALL[token % ALL.len()], token / ALL.len())
    }
}
