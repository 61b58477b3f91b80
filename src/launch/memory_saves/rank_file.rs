//! One rank's file of a checkpoint, from its copy in a slot. Both have safetensors' layout.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::Xxh3;

const METADATA: &str = "__metadata__";
/// Stays in the processor's cache from the read to the write.
const CHUNK_BYTES: usize = 256 << 10;
/// Pages that wait for the disk count against the job's memory limit too.
const MAX_UNSYNCED_BYTES: u64 = 128 << 20;

/// They go by the tensors' names.
pub type Digests = HashMap<String, String>;

/// It is read and not mapped, since a worker could cut it short.
pub struct RankCopy<'a> {
    slot: &'a File,
    metadata: Value,
    tensors: Vec<Tensor>,
}

struct Tensor {
    name: String,
    entry: Value,
    start: u64,
    bytes: u64,
}

impl<'a> RankCopy<'a> {
    pub fn read(slot: &'a File) -> io::Result<Self> {
        let mut length = [0; 8];
        slot.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length).min(slot.metadata()?.len());
        let mut header = vec![0; length as usize];
        slot.read_exact_at(&mut header, 8)?;
        let mut entries: Map<String, Value> = serde_json::from_slice(&header)?;
        let metadata = entries.shift_remove(METADATA).unwrap_or_default();
        let tensor = |(name, entry): (String, Value)| {
            let [start, end] = [0, 1].map(|at| entry["data_offsets"][at].as_u64());
            let bytes = end?.checked_sub(start?)?;
            Some(Tensor { name, entry, start: start?.checked_add(8 + length)?, bytes })
        };
        let tensors = entries.into_iter().map(tensor).collect::<Option<_>>();
        Ok(Self { slot, metadata, tensors: tensors.ok_or(ErrorKind::InvalidData)? })
    }

    fn each_chunk(
        &self,
        tensor: &Tensor,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES.min(tensor.bytes as usize)];
        for at in (0..tensor.bytes).step_by(CHUNK_BYTES) {
            let chunk = &mut buffer[..CHUNK_BYTES.min((tensor.bytes - at) as usize)];
            self.slot.read_exact_at(chunk, tensor.start + at)?;
            take(chunk)?;
        }
        Ok(())
    }

    fn digest(&self, tensor: &Tensor) -> io::Result<String> {
        let mut digest = Xxh3::new();
        digest.update(format!("{}{}", tensor.entry["dtype"], tensor.entry["shape"]).as_bytes());
        self.each_chunk(tensor, |chunk| {
            digest.update(chunk);
            Ok(())
        })?;
        Ok(format!("{:x}", digest.digest128()))
    }

    pub fn digests(&self) -> io::Result<Digests> {
        self.tensors.iter().map(|tensor| Ok((tensor.name.clone(), self.digest(tensor)?))).collect()
    }

    /// Leaves out the tensors that are `elsewhere`, syncs the file, and returns its CRC-32.
    pub fn write(&self, path: &Path, elsewhere: &Digests) -> io::Result<u32> {
        let mut header = Map::from_iter([(METADATA.into(), self.metadata.clone())]);
        let (mut kept, mut end) = (Vec::new(), 0_u64);
        for tensor in &self.tensors {
            let known = elsewhere.get(&tensor.name);
            if known.is_none() || known != Some(&self.digest(tensor)?) {
                let mut entry = tensor.entry.clone();
                entry["data_offsets"] = json!([end, end.saturating_add(tensor.bytes)]);
                end = end.saturating_add(tensor.bytes);
                header.insert(tensor.name.clone(), entry);
                kept.push(tensor);
            }
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let (mut file, mut checksum, mut unsynced) = (File::create(path)?, flate2::Crc::new(), 0);
        let mut put = |bytes: &[u8]| {
            checksum.update(bytes);
            file.write_all(bytes)?;
            unsynced += bytes.len() as u64;
            if unsynced >= MAX_UNSYNCED_BYTES {
                file.sync_data()?;
                // The data set has better use for the cache.
                let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
                unsynced = 0;
            }
            Ok(())
        };
        put(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        kept.into_iter().try_for_each(|tensor| self.each_chunk(tensor, &mut put))?;
        file.sync_all()?;
        Ok(checksum.sum())
    }
}
