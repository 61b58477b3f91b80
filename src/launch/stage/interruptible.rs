//! Reading that a stop can end. Signals are held until the loop runs, and a cancelled job must not
//! copy on.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Seek, SeekFrom};
use std::path::Path;

use ddpl_shared::system::procfs;

use crate::job::signal::Signal;

const READS_BETWEEN_CHECKS: u32 = 64;

pub struct Interruptible {
    file: File,
    reads: u32,
}

pub fn open(path: &Path) -> io::Result<BufReader<Interruptible>> {
    Ok(BufReader::with_capacity(1 << 20, Interruptible { file: File::open(path)?, reads: 0 }))
}

pub fn check_signals() -> io::Result<()> {
    let pending = procfs::pending_signals(std::process::id() as i32);
    // Without a terminal, INT may be a mere warning.
    let is_interrupted = pending.contains(Signal::INT.0) && io::stdin().is_terminal();
    if pending.contains(Signal::TERM.0) || is_interrupted {
        return Err(io::Error::other("stopped"));
    }
    Ok(())
}

impl Read for Interruptible {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.reads = (self.reads + 1) % READS_BETWEEN_CHECKS;
        if self.reads == 0 {
            check_signals()?;
        }
        self.file.read(bytes)
    }
}

impl Seek for Interruptible {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
