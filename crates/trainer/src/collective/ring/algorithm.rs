//! Ring all-reduce. Each part is summed once, in a fixed order, and then copied round, so every
//! rank ends with the same bits, whichever of its links are shared memory.

use std::io;

use ddpl_shared::ranks::partition_range;
use nix::poll::PollFlags;

use super::link::{Link, wait};

/// Values received at a time: few enough to be in the cache still when they are added.
const CHUNK: usize = 1 << 15;

pub struct Ring {
    rank: usize,
    ranks: usize,
    next: Link,
    previous: Link,
    incoming: Vec<f32>,
}

impl Ring {
    pub fn new(rank: usize, ranks: usize, next: Link, previous: Link) -> Self {
        Self { rank, ranks, next, previous, incoming: vec![0.0; CHUNK] }
    }

    /// Whether any rank's link is TCP. All ranks must ask.
    pub fn uses_network(&mut self) -> io::Result<bool> {
        let mut links = [f32::from(!self.next.is_shared_memory())];
        self.all_reduce(&mut links).map(|()| links[0] > 0.0)
    }

    pub fn all_reduce(&mut self, values: &mut [f32]) -> io::Result<()> {
        let rank = self.rank;
        let ranks = self.ranks;
        let len = values.len();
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
                    for (sum, value) in sums.iter_mut().zip(&incoming) {
                        *sum += value;
                    }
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
            let sent = self.next.send(outgoing)?;
            let received = self.previous.receive(into)?;
            into = &mut into[received..];
            if sent + received == 0 {
                let both = [(&self.previous, PollFlags::POLLIN), (&self.next, PollFlags::POLLOUT)];
                wait(&both[..1 + usize::from(!outgoing.is_empty())])?;
            }
        }
        Ok(())
    }

    fn send(&mut self, mut outgoing: &[u8]) -> io::Result<()> {
        while !outgoing.is_empty() {
            if self.next.send(&mut outgoing)? == 0 {
                wait(&[(&self.next, PollFlags::POLLOUT)])?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::thread;
    use std::time::Duration;

    use super::super::pipe::Pipe;
    use super::*;

    /// `shared` has a bit for each rank whose link to the next is memory.
    fn rings(ranks: usize, shared: u32) -> Vec<Ring> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = |rank: usize| {
            let (reader, address, _file) = Pipe::create().unwrap();
            let is_shared = shared >> rank & 1 == 1;
            let (writer, reader) =
                is_shared.then(|| (Pipe::open(&address).unwrap(), reader)).unzip();
            let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            (
                Link::new((rank + 1) % ranks, socket, writer).unwrap(),
                Link::new(rank, listener.accept().unwrap().0, reader).unwrap(),
            )
        };
        let (nexts, mut previous): (Vec<_>, Vec<_>) = (0..ranks).map(link).unzip();
        previous.rotate_right(1);
        let links = nexts.into_iter().zip(previous).enumerate();
        links.map(|(rank, (next, previous))| Ring::new(rank, ranks, next, previous)).collect()
    }

    fn on_each_rank<T: Send>(rings: Vec<Ring>, work: impl Fn(Ring) -> T + Sync) -> Vec<T> {
        thread::scope(|scope| {
            let threads = Vec::from_iter(rings.into_iter().map(|ring| scope.spawn(|| work(ring))));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    #[test]
    fn sums_and_broadcasts_any_length_on_any_number_of_ranks() {
        let value = |rank: usize, index: usize| ((rank + 1) * (index % 1001)) as f32;
        for (ranks, shared) in [(2, 0), (2, 0b11), (3, 0), (3, 0b111), (4, 0b0101), (5, 0b01101)] {
            on_each_rank(rings(ranks, shared), |mut ring| {
                assert_eq!(ring.uses_network().unwrap(), shared + 1 != 1 << ranks);
                // The longest overflows the sockets' buffers.
                for len in [0, 1, 3, 1000, 3_000_001] {
                    let mine: Vec<_> = (0..len).map(|index| value(ring.rank, index)).collect();
                    let (mut sums, mut first) = (mine.clone(), mine);
                    ring.all_reduce(&mut sums).unwrap();
                    ring.broadcast(&mut first).unwrap();
                    assert!((0..len).all(|index| sums[index]
                        == (0..ranks).map(|rank| value(rank, index)).sum::<f32>()));
                    assert!((0..len).all(|index| first[index] == value(0, index)));
                }
            });
        }
    }

    #[test]
    fn the_bits_depend_on_neither_the_links_nor_who_is_late() {
        let sums = [0, 0b0101, 0b1111].map(|shared| {
            on_each_rank(rings(4, shared), |mut ring| {
                let mut random = fastrand::Rng::with_seed(ring.rank as u64);
                let mut values = Vec::from_iter((0..1000).map(|_| random.f32()));
                for _ in 0..50 {
                    // Some wait long enough to fall asleep.
                    thread::sleep(Duration::from_micros(random.u64(..500)));
                    for value in values.iter_mut() {
                        *value *= random.f32();
                    }
                    ring.all_reduce(&mut values).unwrap();
                }
                values
            })
        });
        assert!(sums.iter().flatten().all(|values| *values == sums[0][0]));
    }

    #[test]
    fn a_lost_peer_is_named() {
        for (shared, len) in [(0, 8), (0b11, 8), (0b11, 1 << 20)] {
            let mut ring = rings(2, shared).remove(0);
            let error = ring.all_reduce(&mut vec![1.0; len]).unwrap_err();
            assert!(error.to_string().contains("rank 1"), "{error}");
        }
    }
}
