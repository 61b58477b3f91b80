//! Ring all-reduce. Each part is summed once, in a fixed order, and then copied round, so every
//! rank ends with the same bits.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use crate::partition::partition_range;

const TIMEOUT_MINUTES: i32 = 30;
/// Values received at a time: few enough to be in the cache still when they are added.
const CHUNK: usize = 1 << 16;

pub struct Ring {
    rank: usize,
    ranks: usize,
    next: TcpStream,
    previous: TcpStream,
    incoming: Vec<f32>,
}

impl Ring {
    pub fn new(
        rank: usize,
        ranks: usize,
        next: TcpStream,
        previous: TcpStream,
    ) -> io::Result<Self> {
        next.set_nodelay(true)?;
        next.set_nonblocking(true)?;
        previous.set_nonblocking(true)?;
        Ok(Self { rank, ranks, next, previous, incoming: vec![0.0; CHUNK] })
    }

    pub fn all_reduce(&mut self, values: &mut [f32]) -> io::Result<()> {
        let (rank, ranks, len) = (self.rank, self.ranks, values.len());
        for hop in 0..2 * (ranks - 1) {
            let [send, receive] = [hop, hop + 1]
                .map(|back| partition_range(len, (rank + 2 * ranks - back) % ranks, ranks));
            let [send, receive] =
                values.get_disjoint_mut([send, receive]).map_err(io::Error::other)?;
            let mut send = bytemuck::cast_slice(send);
            if hop < ranks - 1 {
                let mut incoming = std::mem::take(&mut self.incoming);
                let added = receive.chunks_mut(CHUNK).try_for_each(|sums| {
                    self.receive(bytemuck::cast_slice_mut(&mut incoming[..sums.len()]), &mut send)?;
                    sums.iter_mut().zip(&incoming).for_each(|(sum, value)| *sum += value);
                    io::Result::Ok(())
                });
                self.incoming = incoming;
                added?;
            } else {
                self.receive(bytemuck::cast_slice_mut(receive), &mut send)?;
            }
            self.send(send)?;
        }
        Ok(())
    }

    pub fn broadcast(&mut self, values: &mut [f32]) -> io::Result<()> {
        for chunk in values.chunks_mut(CHUNK) {
            if self.rank > 0 {
                self.receive(bytemuck::cast_slice_mut(chunk), &mut &[][..])?;
            }
            if self.rank + 1 < self.ranks {
                self.send(bytemuck::cast_slice(chunk))?;
            }
        }
        Ok(())
    }

    /// Fills `into`, and meanwhile sends what it can: if all ranks only sent, or only received,
    /// none would get on.
    fn receive(&mut self, mut into: &mut [u8], outgoing: &mut &[u8]) -> io::Result<()> {
        while !into.is_empty() {
            let sent = self.try_send(outgoing)?;
            let received = self.outcome(self.ranks - 1, (&self.previous).read(into))?;
            into = &mut into[received..];
            if sent + received == 0 {
                self.wait(true, !outgoing.is_empty())?;
            }
        }
        Ok(())
    }

    fn send(&mut self, mut outgoing: &[u8]) -> io::Result<()> {
        while !outgoing.is_empty() {
            if self.try_send(&mut outgoing)? == 0 {
                self.wait(false, true)?;
            }
        }
        Ok(())
    }

    fn try_send(&self, outgoing: &mut &[u8]) -> io::Result<usize> {
        if outgoing.is_empty() {
            return Ok(0);
        }
        let micro_batch = &outgoing[..outgoing.len().min(CHUNK * size_of::<f32>())];
        let sent = self.outcome(1, (&self.next).write(micro_batch))?;
        *outgoing = &outgoing[sent..];
        Ok(sent)
    }

    /// How many bytes moved to or from the rank that is `ahead` places on.
    fn outcome(&self, ahead: usize, result: io::Result<usize>) -> io::Result<usize> {
        let peer = (self.rank + ahead) % self.ranks;
        match result {
            Ok(0) => Err(io::Error::other(format!("rank {peer} closed its connection"))),
            Ok(bytes) => Ok(bytes),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Ok(0)
            }
            Err(error) => Err(io::Error::other(format!("lost rank {peer}: {error}"))),
        }
    }

    fn wait(&self, to_read: bool, to_write: bool) -> io::Result<()> {
        let mut both = [
            PollFd::new(self.previous.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.next.as_fd(), PollFlags::POLLOUT),
        ];
        let wanted = &mut both[usize::from(!to_read)..1 + usize::from(to_write)];
        // Minute by minute, so that a suspension of the job counts as one.
        for _ in 0..TIMEOUT_MINUTES {
            match poll(wanted, 60_000_u16) {
                Ok(0) => {}
                Ok(_) | Err(Errno::EINTR) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
        let peer = (self.rank + if to_read { self.ranks - 1 } else { 1 }) % self.ranks;
        Err(io::Error::other(format!("waited {TIMEOUT_MINUTES} minutes for rank {peer}")))
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    fn rings(ranks: usize) -> Vec<Ring> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = |_| {
            (
                TcpStream::connect(listener.local_addr().unwrap()).unwrap(),
                listener.accept().unwrap().0,
            )
        };
        let (nexts, mut previous): (Vec<_>, Vec<_>) = (0..ranks).map(connect).unzip();
        previous.rotate_right(1);
        nexts
            .into_iter()
            .zip(previous)
            .enumerate()
            .map(|(rank, (next, previous))| Ring::new(rank, ranks, next, previous).unwrap())
            .collect()
    }

    #[test]
    fn sums_and_broadcasts_any_length_on_any_number_of_ranks() {
        let value = |rank: usize, index: usize| ((rank + 1) * (index % 1001)) as f32;
        for ranks in 2..=5 {
            thread::scope(|scope| {
                for (rank, mut ring) in rings(ranks).into_iter().enumerate() {
                    scope.spawn(move || {
                        // The longest overflows the sockets' buffers.
                        for len in [0, 1, 3, 1000, 3_000_001] {
                            let mine: Vec<_> = (0..len).map(|index| value(rank, index)).collect();
                            let (mut sums, mut first) = (mine.clone(), mine);
                            ring.all_reduce(&mut sums).unwrap();
                            ring.broadcast(&mut first).unwrap();
                            assert!((0..len).all(|index| sums[index]
                                == (0..ranks).map(|rank| value(rank, index)).sum::<f32>()));
                            assert!((0..len).all(|index| first[index] == value(0, index)));
                        }
                    });
                }
            });
        }
    }

    #[test]
    fn a_lost_peer_is_named() {
        let mut ring = rings(2).remove(0);
        let error = ring.all_reduce(&mut [1.0; 8]).unwrap_err();
        assert!(error.to_string().contains("rank 1"), "{error}");
    }
}
