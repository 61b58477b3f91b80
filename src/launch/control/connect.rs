//! A follower's search for its leader. It blocks, so it runs on a thread.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::text::duration::brief;

use super::handshake::{self, Block, Prover, Transcript};
use super::key::{self, Key, KeyName};
use super::{KEY_HELP, Rendezvous};

/// A problem with the key may be a slow file system, or a stranger who poses as the leader.
const KEY_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection on which something has greeted us in the name of this job.
struct GreetedStream {
    stream: TcpStream,
    port: u16,
    key_name: KeyName,
    nonce: Block,
}

impl Rendezvous {
    pub fn is_leader_up(&self, timeout: Duration) -> bool {
        self.search(timeout, |_| Some(())).is_ok()
    }

    pub fn connect(&self, run_dir: &RunDir, timeout: Duration) -> Result<TcpStream> {
        let mut first_trouble = None::<Instant>;
        let found = self.search(timeout, |greeted| {
            let is_last_try =
                first_trouble.is_some_and(|since| since.elapsed() >= KEY_TIMEOUT.min(timeout / 2));
            match self.authenticate(greeted, run_dir, is_last_try) {
                Err(_) if !is_last_try => {
                    first_trouble.get_or_insert_with(Instant::now);
                    None
                }
                result => result.transpose(),
            }
        });
        found.unwrap_or_else(|why| {
            Err(Error::failed(format_args!("waited {} for {}", brief(timeout), self.leader()))
                .note(format_args!("tried ports {:?}: {why}", self.ports))
                .help("see its output for errors; --master-addr and --control-port choose another address and port"))
        })
    }

    /// Tries the ports in turn until `accept` is satisfied. Otherwise gives the last obstacle.
    fn search<T>(
        &self,
        timeout: Duration,
        mut accept: impl FnMut(GreetedStream) -> Option<T>,
    ) -> io::Result<T> {
        let start = Instant::now();
        let mut obstacle = io::ErrorKind::TimedOut.into();
        while start.elapsed() < timeout {
            // Brisk at first, then ever more patient with a busy leader.
            let per_try =
                (start.elapsed() / 4).clamp(Duration::from_millis(500), Duration::from_secs(10));
            let (hosts, fallback) = (self.addresses(), self.fallback_addresses());
            let hosts = hosts.unwrap_or_else(|error| {
                obstacle = error;
                Vec::new()
            });
            for &port in &self.ports {
                let address = |host: &SocketAddr| SocketAddr::new(host.ip(), port);
                for host in hosts.iter().chain(&fallback).take_while(|_| start.elapsed() < timeout)
                {
                    let greeted = self.try_address(address(host), per_try).map(|greeted| {
                        // The leader may have come up between the tries, and the user's network is preferred.
                        let preferred = hosts.iter().filter(|_| !hosts.contains(host));
                        let mut tries =
                            preferred.map(|host| self.try_address(address(host), per_try));
                        tries.find_map(Result::ok).unwrap_or(greeted)
                    });
                    match greeted.map(&mut accept) {
                        Ok(Some(found)) => return Ok(found),
                        Ok(None) => {}
                        Err(error) => obstacle = error,
                    }
                }
            }
            let pause = (start.elapsed() / 4).max(Duration::from_millis(5));
            thread::sleep(pause.min(Duration::from_millis(500)));
        }
        Err(obstacle)
    }

    /// Looked up each time: the name of a pod resolves only once it runs.
    fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let host = self.leader_host.clone().or_else(|| self.address_file.as_ref()?.hosts().pop());
        let unknown = "it has not left its name in the run directory, which all nodes must share";
        (host.ok_or(io::Error::other(unknown))?, 0).to_socket_addrs().map(Vec::from_iter)
    }

    fn fallback_addresses(&self) -> Vec<SocketAddr> {
        let found = self.fallback_host.as_deref().and_then(|host| (host, 0).to_socket_addrs().ok());
        found.into_iter().flatten().collect()
    }

    fn try_address(&self, address: SocketAddr, timeout: Duration) -> io::Result<GreetedStream> {
        let mut stream = TcpStream::connect_timeout(&address, timeout)?;
        let greeting = read_within(&mut stream, timeout)?;
        let (key_name, nonce) = handshake::read_greeting(&greeting, &self.identity)
            .ok_or(io::Error::other("another program answered"))?;
        Ok(GreetedStream { stream, port: address.port(), key_name, nonce })
    }

    /// Returns nothing if the connection broke, as when strangers crowd it out.
    fn authenticate(
        &self,
        greeted: GreetedStream,
        run_dir: &RunDir,
        is_last_try: bool,
    ) -> Result<Option<TcpStream>> {
        let GreetedStream { mut stream, port, key_name, nonce } = greeted;
        let key = Key::read(run_dir, &key_name);
        if key.is_err() && is_last_try {
            // The leader then tells why this node does not join.
            let _ = stream.write_all(&handshake::NO_KEY);
        }
        let path = key::path(run_dir, &key_name);
        let is_missing = key.as_ref().is_err_and(|why| why.kind() == io::ErrorKind::NotFound);
        let key = key.or_input(format_args!("cannot read the job's key {}", path.display()));
        let key = key.map_err(|error| if is_missing { error.help(KEY_HELP) } else { error })?;
        let mut exchange = || {
            let follower_nonce: Block = key::random()?;
            let transcript = Transcript {
                key: &key,
                identity: &self.identity,
                port,
                leader_nonce: &nonce,
                follower_nonce: &follower_nonce,
            };
            stream.write_all(&[follower_nonce, transcript.proof(Prover::Follower)].concat())?;
            let proof: Block = read_within(&mut stream, KEY_TIMEOUT)?;
            io::Result::Ok(transcript.is_proof(Prover::Leader, &proof))
        };
        match exchange() {
            Ok(true) => Ok(Some(stream)),
            Err(_) => Ok(None),
            Ok(false) => {
                let error = format!("{} does not have the same key as this task", self.leader());
                Err(Error::input(error).help(KEY_HELP))
            }
        }
    }
}

/// The deadline is for all the bytes, so a trickle cannot stretch it.
fn read_within<const N: usize>(stream: &mut TcpStream, timeout: Duration) -> io::Result<[u8; N]> {
    let (mut bytes, mut filled, start) = ([0; N], 0, Instant::now());
    while filled < N {
        let left = timeout.checked_sub(start.elapsed()).ok_or(io::ErrorKind::TimedOut)?;
        stream.set_read_timeout(Some(left))?;
        match stream.read(&mut bytes[filled..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => filled += len,
        }
    }
    Ok(bytes)
}
