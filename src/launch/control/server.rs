//! The leader's control port, and its connections to the followers.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown};
use std::time::{Duration, Instant};

use ddpl_shared::error::{Context, Result};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::system::open_files;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Registry, Token};
use nix::sys::socket::{Backlog, listen};
use tempfile::TempPath;

use super::Rendezvous;
use super::handshake::{self, Answer, Block, Prover, Transcript};
use super::key::{self, Key, KeyName};
use crate::job::leader::LeaderInput;
use crate::job::protocol::{Order, Report};
use crate::launch::json_socket::{Incoming, JsonSocket};
use crate::launch::poll_source::PollSource;

/// Connections that have proved nothing yet, beyond one for each agent. The oldest makes way.
const MAX_UNAUTHENTICATED: usize = 1024;
/// Descriptors that strangers must leave for the job's own use.
const RESERVED_FILES: usize = 512;
/// The limit is there so that a flood of callers cannot hold the loop.
const ACCEPTS_PER_TURN: usize = 32;
const LISTENER: Token = PollSource::ControlListener.token(0);

/// It is open until every follower has joined.
struct Acceptor {
    listener: TcpListener,
    port: u16,
    identity: Block,
    key: Key,
    key_name: KeyName,
    max_unauthenticated: usize,
    /// The first caller that has said that it has no key.
    keyless: Option<IpAddr>,
    /// They are ordered by age, each with the nonce that it was sent.
    unauthenticated: BTreeMap<usize, (JsonSocket<TcpStream>, Block)>,
}

pub struct ControlServer {
    acceptor: Option<Acceptor>,
    /// The key's and the leader's address.
    files: Vec<TempPath>,
    next_peer: usize,
    /// These have proved that they hold the key. Each has its agent's number once it has joined.
    peers: HashMap<usize, (JsonSocket<TcpStream>, Option<usize>)>,
    /// These agents were hung up on, and are kept until they show a sign of life.
    half_closed: HashMap<usize, (JsonSocket<TcpStream>, usize)>,
    /// It is indexed by agent.
    peer_of: Vec<Option<usize>>,
    absent: usize,
}

impl ControlServer {
    /// A job with one agent opens no port.
    pub fn open(rendezvous: &Rendezvous, run_dir: &RunDir, registry: &Registry) -> Result<Self> {
        let (agents, mut files) = (rendezvous.agents, Vec::new());
        let mut acceptor =
            (agents > 1).then(|| Acceptor::open(rendezvous, run_dir, &mut files)).transpose()?;
        if let Some(Acceptor { listener, .. }) = &mut acceptor {
            registry
                .register(listener, LISTENER, Interest::READABLE)
                .or_failed("cannot poll the control port")?;
        }
        let (peers, half_closed, peer_of) = (HashMap::new(), HashMap::new(), vec![None; agents]);
        Ok(Self { acceptor, files, next_peer: 0, peers, half_closed, peer_of, absent: agents - 1 })
    }

    pub fn accept(&mut self, registry: &Registry) {
        let Some(acceptor) = &mut self.acceptor else { return };
        for _ in 0..ACCEPTS_PER_TURN {
            let stream = match acceptor.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(_) => return,
            };
            self.next_peer += 1;
            let token = PollSource::Peer.token(self.next_peer);
            let link =
                stream.set_nodelay(true).and_then(|()| JsonSocket::new(stream, registry, token));
            let (Ok(mut link), Ok(nonce)) = (link, key::random()) else { continue };
            link.send_bytes(&handshake::greeting(&acceptor.identity, &acceptor.key_name, &nonce));
            acceptor.unauthenticated.insert(self.next_peer, (link, nonce));
            if acceptor.unauthenticated.len() > self.absent + acceptor.max_unauthenticated {
                acceptor.unauthenticated.pop_first();
            }
        }
        // This makes the poll tell of those that are still waiting.
        let _ = registry.reregister(&mut acceptor.listener, LISTENER, Interest::READABLE);
    }

    /// Call until it returns nothing.
    pub fn receive(&mut self, peer: usize) -> Option<LeaderInput> {
        if let Some(link) = self.acceptor.as_mut().and_then(|acceptor| acceptor.admit(peer)) {
            self.peers.insert(peer, (link, None));
        }
        if let Some((link, _)) = self.half_closed.get_mut(&peer) {
            link.receive::<Report>()?;
            return self.half_closed.remove(&peer).map(|(_, agent)| LeaderInput::Lost(agent));
        }
        let (link, known) = self.peers.get_mut(&peer)?;
        match (link.receive()?, *known) {
            (Incoming::Message(report), Some(agent)) => Some(LeaderInput::Report(agent, report)),
            (Incoming::Message(report @ Report::Join { agent: agent @ 1.., .. }), None)
                if self.peer_of.get(agent) == Some(&None) =>
            {
                (*known, self.peer_of[agent]) = (Some(agent), Some(peer));
                self.absent -= 1;
                self.acceptor.take_if(|_| self.absent == 0);
                Some(LeaderInput::Report(agent, report))
            }
            (_, agent) => {
                self.peers.remove(&peer);
                agent.map(LeaderInput::Lost)
            }
        }
    }

    /// It may be a stranger, so it is no reason to stop waiting for the others.
    pub fn keyless_caller(&self) -> Option<IpAddr> {
        Some(self.acceptor.as_ref()?.keyless?.to_canonical())
    }

    pub fn tell(&mut self, agent: usize, order: &Order) {
        if let Some((link, _)) = self.peer_of[agent].and_then(|peer| self.peers.get_mut(&peer)) {
            link.send(order);
        }
    }

    pub fn broadcast(&mut self, order: &Order) {
        for (link, _) in self.peers.values_mut() {
            link.send(order);
        }
    }

    /// The address at which `agent` reached this node.
    pub fn address_used_by(&self, agent: usize) -> Option<IpAddr> {
        let (link, _) = self.peers.get(&self.peer_of[agent]?)?;
        Some(link.stream().local_addr().ok()?.ip().to_canonical())
    }

    pub fn address_of(&self, agent: usize) -> Option<IpAddr> {
        let (link, _) = self.peers.get(&self.peer_of[agent]?)?;
        Some(link.stream().peer_addr().ok()?.ip().to_canonical())
    }

    /// TCP repeats the close, so a node that comes back answers it, and is reported lost again.
    pub fn hang_up(&mut self, agent: usize) {
        let known = self.peer_of[agent].and_then(|peer| self.peers.remove_entry(&peer));
        let Some((peer, (link, _))) = known else { return };
        let _ = link.stream().shutdown(Shutdown::Write);
        self.half_closed.insert(peer, (link, agent));
    }

    /// Returns its files, whose removal may block.
    pub fn close(&mut self) -> Vec<TempPath> {
        self.acceptor = None;
        std::mem::take(&mut self.files)
    }

    /// Waits for the followers to hang up: closing first could reset the order away, unread.
    pub fn dismiss(&mut self, poll: &mut Poll, timeout: Duration) {
        self.broadcast(&Order::Exit);
        let (start, mut events) = (Instant::now(), Events::with_capacity(256));
        while let Some(left) = timeout.checked_sub(start.elapsed()).filter(|_| !self.has_no_peers())
        {
            let _ = poll.poll(&mut events, Some(left));
            for event in &events {
                if let (PollSource::Peer, peer) = PollSource::of(event.token()) {
                    while self.receive(peer).is_some() {}
                }
            }
        }
    }

    pub fn has_no_peers(&self) -> bool {
        self.peers.is_empty()
    }
}

impl Acceptor {
    /// `files` gets those that it publishes.
    fn open(rendezvous: &Rendezvous, run_dir: &RunDir, files: &mut Vec<TempPath>) -> Result<Self> {
        let own_files = rendezvous.agents + RESERVED_FILES;
        let spare_files =
            open_files::allow(own_files + MAX_UNAUTHENTICATED).saturating_sub(own_files);
        let attempt = format!("cannot write the job's key to {}", run_dir.keys().display());
        let key_name = key::random().or_failed(&attempt)?;
        let (key, key_file) = Key::publish(run_dir, &key_name).or_failed(&attempt)?;
        files.extend(key_file);
        if let Some(address_file) = &rendezvous.address_file {
            files.push(address_file.publish().or_failed(&attempt)?);
        }
        let (listener, port) = bind_first_free(rendezvous)
            .or_failed(format_args!("cannot listen on any of the ports {:?}", rendezvous.ports))
            .map_err(|error| error.help("choose a free one with --control-port"))?;
        let _ = listen(&listener, Backlog::MAXALLOWABLE);
        let (identity, unauthenticated) = (rendezvous.identity, BTreeMap::new());
        let max_unauthenticated = spare_files.clamp(16, MAX_UNAUTHENTICATED);
        Ok(Self {
            listener,
            port,
            identity,
            key,
            key_name,
            max_unauthenticated,
            keyless: None,
            unauthenticated,
        })
    }

    /// The connection, once it has proved that it holds the key.
    fn admit(&mut self, peer: usize) -> Option<JsonSocket<TcpStream>> {
        let incoming = self.unauthenticated.get_mut(&peer)?.0.receive_bytes()?;
        let (mut link, nonce) = self.unauthenticated.remove(&peer)?;
        let Incoming::<Answer>::Message(answer) = incoming else { return None };
        if answer == handshake::NO_KEY {
            self.keyless = self.keyless.or(link.stream().peer_addr().ok().map(|peer| peer.ip()));
        }
        let (follower_nonce, proof) = answer.split_at(size_of::<Block>());
        let transcript = Transcript {
            key: &self.key,
            identity: &self.identity,
            port: self.port,
            leader_nonce: &nonce,
            follower_nonce,
        };
        let is_proven = transcript.is_proof(Prover::Follower, proof);
        // A refusal is spoken, since a follower that is merely crowded out must try again.
        let reply = if is_proven { transcript.proof(Prover::Leader) } else { Block::default() };
        link.send_bytes(&reply);
        is_proven.then_some(link)
    }
}

fn bind_first_free(rendezvous: &Rendezvous) -> io::Result<(TcpListener, u16)> {
    let bind = |port| {
        let bind = |ip: IpAddr| Ok((TcpListener::bind((ip, port).into())?, port));
        if rendezvous.is_single_node {
            return bind(Ipv4Addr::LOCALHOST.into());
        }
        // Takes IPv4 too, unless IPv6 is switched off.
        bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|error: io::Error| match error.kind() {
            ErrorKind::AddrInUse => Err(error),
            _ => bind(Ipv4Addr::UNSPECIFIED.into()),
        })
    };
    let none = Err(ErrorKind::AddrInUse.into());
    rendezvous.ports.iter().fold(none, |bound, &port| bound.or_else(|_| bind(port)))
}
