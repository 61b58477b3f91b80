//! Writing a tensor from its shards, a buffer at a time.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use crate::checkpoints::tensor_file::Tensor;

/// For all shards of a tensor together.
const BUFFER_BYTES: usize = 8 << 20;

pub struct Shard {
    /// Whose file it is in.
    pub rank: usize,
    pub stored: Tensor,
    pub offsets: Vec<u64>,
}

pub struct ShardedTensor {
    pub whole: Tensor,
    /// None is empty, and no two begin at the same place.
    pub shards: Vec<Shard>,
    pub value_bytes: u64,
}

/// Several of them may read one file.
struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

fn copy(source: impl Read, bytes: u64, out: &mut BufWriter<File>) -> io::Result<()> {
    let copied = io::copy(&mut source.take(bytes), out)?;
    if copied == bytes { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

impl ShardedTensor {
    /// Returns whether the shards fill the tensor, and no two overlap.
    pub fn is_tiled(&self) -> bool {
        let Tensor { shape, dtype, bytes, .. } = &self.whole;
        let range = |shard: &Shard, axis: usize| {
            shard.offsets[axis]..shard.offsets[axis].saturating_add(shard.stored.shape[axis])
        };
        let fits = |shard: &Shard| {
            let values =
                shard.stored.shape.iter().try_fold(1_u64, |all, &size| all.checked_mul(size));
            (shard.offsets.len(), shard.stored.shape.len()) == (shape.len(), shape.len())
                && shard.stored.dtype == *dtype
                && values.and_then(|all| all.checked_mul(self.value_bytes))
                    == Some(shard.stored.bytes)
                && (0..shape.len()).all(|axis| range(shard, axis).end <= shape[axis])
        };
        let overlap = |one: &Shard, other: &Shard| {
            let mut ranges = (0..shape.len()).map(|axis| (range(one, axis), range(other, axis)));
            ranges.all(|(one, other)| one.start < other.end && other.start < one.end)
        };
        let is_apart =
            |at: usize| !self.shards[..at].iter().any(|other| overlap(&self.shards[at], other));
        self.shards.iter().all(fits)
            && self.shards.iter().map(|shard| shard.stored.bytes).sum::<u64>() == *bytes
            && (0..self.shards.len()).all(is_apart)
    }

    /// It must be tiled. Going through the whole in order goes through each shard in order too.
    pub fn write(&self, files: &[File], out: &mut BufWriter<File>) -> io::Result<()> {
        let shape = &self.whole.shape;
        let is_cut =
            |axis: &usize| self.shards.iter().any(|shard| shard.stored.shape[*axis] < shape[*axis]);
        let axis = (0..shape.len()).rfind(is_cut).unwrap_or(0);
        let mut shards = Vec::from_iter(&self.shards);
        shards.sort_by_key(|shard| shard.offsets.get(axis));
        if axis == 0 {
            // Between two files, the kernel or the file server does the copying.
            return shards.iter().try_for_each(|Shard { rank, stored, .. }| {
                let mut file = &files[*rank];
                file.seek(SeekFrom::Start(stored.start))?;
                copy(file, stored.bytes, out)
            });
        }
        let mut readers = Vec::from_iter(shards.iter().map(|Shard { rank, stored, .. }| {
            let room = (BUFFER_BYTES / shards.len()).min(stored.bytes as usize);
            BufReader::with_capacity(room, ReadAt(&files[*rank], stored.start))
        }));
        let mut index = vec![0_u64; axis];
        for _ in 0..shape[..axis].iter().product() {
            for (Shard { stored, offsets, .. }, reader) in shards.iter().copied().zip(&mut readers)
            {
                let has =
                    |outer: usize| index[outer].wrapping_sub(offsets[outer]) < stored.shape[outer];
                if (0..axis).all(has) {
                    copy(
                        reader,
                        stored.shape[axis..].iter().product::<u64>() * self.value_bytes,
                        out,
                    )?;
                }
            }
            for outer in (0..axis).rev() {
                index[outer] = (index[outer] + 1) % shape[outer];
                if index[outer] > 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn cuts(dice: &mut fastrand::Rng, size: u64) -> Vec<(u64, u64)> {
        let mut edges = vec![0];
        edges.extend((1..size).filter(|_| dice.u8(..4) == 0));
        edges.push(size);
        edges.windows(2).map(|pair| (pair[0], pair[1] - pair[0])).collect()
    }

    #[test]
    fn any_grid_of_shards_is_joined_and_one_with_a_hole_is_refused() {
        for seed in 0..300 {
            let mut dice = fastrand::Rng::with_seed(seed);
            let shape = [(); 3].map(|()| dice.u64(1..6));
            let tensor = |shape: Vec<u64>, start| {
                let bytes = shape.iter().product();
                Tensor { name: String::new(), dtype: "U8".into(), shape, start, bytes }
            };
            let (mut data, mut shards) = (Vec::new(), Vec::new());
            let [xs, ys, zs] = shape.map(|size| cuts(&mut dice, size));
            for [x, y, z] in xs
                .iter()
                .flat_map(|x| ys.iter().map(move |y| (x, y)))
                .flat_map(|(x, y)| zs.iter().map(move |z| [*x, *y, *z]))
            {
                let stored = tensor(vec![x.1, y.1, z.1], data.len() as u64);
                for at in 0..stored.bytes {
                    let (i, j, k) = (x.0 + at / z.1 / y.1, y.0 + at / z.1 % y.1, z.0 + at % z.1);
                    data.push(((i * shape[1] + j) * shape[2] + k) as u8);
                }
                shards.push(Shard { rank: 0, stored, offsets: vec![x.0, y.0, z.0] });
            }
            dice.shuffle(&mut shards);
            let mut sharded =
                ShardedTensor { whole: tensor(shape.into(), 0), shards, value_bytes: 1 };
            let [mut source, target] = [(); 2].map(|()| tempfile::tempfile().unwrap());
            source.write_all(&data).unwrap();
            let mut out = BufWriter::new(target);
            assert!(sharded.is_tiled());
            sharded.write(&[source], &mut out).unwrap();
            let mut joined = Vec::new();
            ReadAt(&out.into_inner().unwrap(), 0).read_to_end(&mut joined).unwrap();
            assert_eq!(joined, Vec::from_iter(0..data.len() as u8), "seed {seed}");
            sharded.shards.pop();
            assert!(!sharded.is_tiled(), "seed {seed}");
        }
    }
}
