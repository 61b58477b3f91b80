//! One rank's file of a checkpoint, from its copy in a slot. Both have safetensors' layout.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use xxhash_rust::xxh3::Xxh3;

use super::divergence::FiniteCheck;
use crate::checkpoints::tensor_file::{self, Tensor, TensorFile, each_chunk};
use crate::job::protocol::WriteError;

/// Pages that wait for the disk count against the job's memory limit too.
const MAX_UNSYNCED_BYTES: u64 = 128 << 20;

/// They go by the tensors' names.
pub type Digests = HashMap<String, String>;

pub struct RankCopy<'a> {
    slot: &'a File,
    contents: TensorFile,
}

impl<'a> RankCopy<'a> {
    pub fn read(slot: &'a File) -> io::Result<Self> {
        Ok(Self { slot, contents: TensorFile::read(slot)? })
    }

    fn digest(&self, tensor: &Tensor) -> io::Result<String> {
        let mut digest = Xxh3::new();
        digest.update(format!("{}{:?}", tensor.dtype, tensor.shape).as_bytes());
        each_chunk(self.slot, tensor.start, tensor.bytes, |chunk| {
            digest.update(chunk);
            Ok(())
        })?;
        Ok(format!("{:x}", digest.digest128()))
    }

    pub fn digests(&self) -> io::Result<Digests> {
        let tensors = self.contents.tensors.iter();
        tensors.map(|tensor| Ok((tensor.name.clone(), self.digest(tensor)?))).collect()
    }

    /// Leaves out the tensors that are `elsewhere`, syncs the file, and returns its CRC-32.
    pub fn write(&self, path: &Path, elsewhere: &Digests) -> Result<u32, WriteError> {
        let TensorFile { metadata, tensors } = &self.contents;
        let mut kept = Vec::new();
        for tensor in tensors {
            let known = elsewhere.get(&tensor.name);
            if known.is_none() || known != Some(&self.digest(tensor)?) {
                kept.push(tensor);
            }
        }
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
            io::Result::Ok(())
        };
        put(&tensor_file::header(metadata.clone(), kept.iter().copied()))?;
        let check = FiniteCheck::of(metadata);
        for tensor in kept {
            let mut is_finite = true;
            each_chunk(self.slot, tensor.start, tensor.bytes, |chunk| {
                is_finite &= check.passes(tensor, chunk);
                put(chunk)
            })?;
            if !is_finite {
                return Err(WriteError::Diverged(tensor.name.clone()));
            }
        }
        file.sync_all()?;
        Ok(checksum.sum())
    }
}
