//! A queue of bytes from one process to another, in memory that they share.
//!
//! The memory is a file with no name, so nothing is left of it once both have ended, however they end.
//! The writer opens it through the reader's `/proc/PID/fd`, which the kernel closes to other users.
#![allow(unsafe_code, reason = "no safe type describes memory that another process writes")]

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

/// Small enough to stay in the cache.
const CAPACITY: usize = 512 << 10;
/// The most that moves at once, so that the other end can work meanwhile.
const PIECE: usize = 32 << 10;
const HEADER: usize = size_of::<[EndState; 2]>();

/// Each end's state has cache lines of its own, so that their writes do not contend.
#[repr(C, align(128))]
struct EndState {
    /// The bytes that it has written or read so far.
    moved: AtomicUsize,
    is_asleep: AtomicBool,
}

#[derive(Clone, Copy)]
enum End {
    Reader,
    Writer,
}

pub struct Pipe {
    memory: MmapRaw,
    end: End,
}

/// Where the writer finds the memory.
#[derive(Serialize, Deserialize)]
pub struct PipeAddress {
    path: PathBuf,
    /// What that link says. It is random, so that no other file can be taken for it.
    target: PathBuf,
}

impl Pipe {
    /// The reader's end. The address holds until the file is dropped.
    pub fn create() -> io::Result<(Self, PipeAddress, File)> {
        let name = format!("ddpl-ring-{:016x}", getrandom::u64().map_err(io::Error::other)?);
        let file = File::from(memfd_create(name.as_str(), MFdFlags::MFD_CLOEXEC)?);
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len((HEADER + CAPACITY) as u64)?;
        let path = PathBuf::from(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        let target = format!("/memfd:{name} (deleted)").into();
        Ok((Self::map(&file, End::Reader)?, PipeAddress { path, target }, file))
    }

    /// The writer's end. Fails on another node, and in a container that cannot see the reader.
    pub fn open(PipeAddress { path, target }: &PipeAddress) -> io::Result<Self> {
        if fs::read_link(path)? != *target {
            return Err(io::ErrorKind::NotFound.into());
        }
        Self::map(&File::options().read(true).write(true).open(path)?, End::Writer)
    }

    fn map(file: &File, end: End) -> io::Result<Self> {
        Ok(Self { memory: MmapOptions::new().len(HEADER + CAPACITY).map_raw(file)?, end })
    }

    /// Gives this end's state, and then the other's.
    fn states(&self) -> (&EndState, &EndState) {
        // SAFETY: the mapping starts on a page with two of them, which begin as zeros. They are all atomics.
        let states = unsafe { &*self.memory.as_ptr().cast::<[EndState; 2]>() };
        (&states[self.end as usize], &states[1 - self.end as usize])
    }

    /// The bytes that are this end's to fill or to empty now, as far as they lie in a row.
    fn span(&self) -> (*mut u8, usize) {
        let (mine, theirs) = self.states();
        let position = mine.moved.load(SeqCst);
        let lead = self.end as usize * CAPACITY;
        let length = theirs.moved.load(SeqCst).wrapping_add(lead).wrapping_sub(position);
        let start = position % CAPACITY;
        (
            self.memory.as_mut_ptr().wrapping_add(HEADER + start),
            length.min(CAPACITY - start).min(PIECE),
        )
    }

    fn advance(&mut self, length: usize) -> usize {
        if length > 0 {
            self.states().0.moved.fetch_add(length, SeqCst);
        }
        length
    }

    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let (start, length) = self.span();
        // SAFETY: the span is inside the mapping, and the reader leaves it alone until `advance`.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), length.min(bytes.len())) };
        self.advance(length.min(bytes.len()))
    }

    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        let (start, length) = self.span();
        // SAFETY: the span is inside the mapping, and the writer leaves it alone until `advance`.
        unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), length.min(bytes.len())) };
        self.advance(length.min(bytes.len()))
    }

    pub fn is_ready(&self) -> bool {
        self.span().1 > 0
    }

    /// Set this, and then ask `is_ready` once more before sleeping: either that sees the other end's
    /// move, or the other end sees this.
    pub fn set_asleep(&self, is_asleep: bool) {
        self.states().0.is_asleep.store(is_asleep, SeqCst);
    }

    /// True once for each sleep of the other end.
    pub fn must_wake_peer(&self) -> bool {
        let is_asleep = &self.states().1.is_asleep;
        is_asleep.load(SeqCst) && is_asleep.swap(false, SeqCst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_is_private_has_no_name_and_is_never_mistaken() {
        use std::os::unix::fs::MetadataExt;

        let (_reader, address, file) = Pipe::create().unwrap();
        let metadata = file.metadata().unwrap();
        assert_eq!((metadata.mode() & 0o777, metadata.nlink()), (0o600, 0));
        assert!(Pipe::open(&address).is_ok());
        let (_, other, _file) = Pipe::create().unwrap();
        assert!(Pipe::open(&PipeAddress { path: other.path, target: address.target }).is_err());
    }
}
