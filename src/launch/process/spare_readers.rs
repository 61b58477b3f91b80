//! A signal that stops the job may kill the `tee` or `conda run` that reads a worker's output, and
//! a `print` in its save would then fail. The keeper stands by as a second reader.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ddpl_shared::system::procfs;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct SpareReaders {
    pipes: BTreeSet<u64>,
    threads: Vec<JoinHandle<io::Result<u64>>>,
}

fn pipe_at(path: impl AsRef<Path>) -> Option<u64> {
    fs::metadata(path).ok().filter(|file| file.file_type().is_fifo()).map(|file| file.ino())
}

/// The mode of a link in `/proc` says how its file was opened.
fn has_reader(pipe: u64) -> bool {
    let processes = procfs::descendants(std::process::id() as i32).into_iter();
    let files =
        processes.filter_map(|process| fs::read_dir(format!("/proc/{}/fd", process.pid)).ok());
    files.flatten().flatten().any(|file| {
        pipe_at(file.path()) == Some(pipe)
            && file.metadata().is_ok_and(|link| link.mode() & 0o400 != 0)
    })
}

impl SpareReaders {
    pub fn stand_by(&mut self, pid: i32) {
        self.pipes.extend(["/proc/self/fd/1", "/proc/self/fd/2"].into_iter().filter_map(pipe_at));
        for number in [1, 2] {
            let path = format!("/proc/{pid}/fd/{number}");
            let Some(pipe) = pipe_at(&path).filter(|&pipe| self.pipes.insert(pipe)) else {
                continue;
            };
            // Opening would block if the writer has just gone.
            let opened =
                File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path);
            let read = move || {
                let mut reader = opened?;
                fcntl(&reader, FcntlArg::F_SETFL(OFlag::empty()))?;
                while has_reader(pipe) {
                    thread::sleep(CHECK_INTERVAL);
                }
                match number {
                    1 => io::copy(&mut reader, &mut io::stdout()),
                    _ => io::copy(&mut reader, &mut io::stderr()),
                }
            };
            self.threads.extend(thread::Builder::new().spawn(read));
        }
    }
}

impl Drop for SpareReaders {
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.threads.iter().all(JoinHandle::is_finished)
            && start.elapsed() < LAST_OUTPUT_TIMEOUT
        {
            thread::sleep(CHECK_INTERVAL / 10);
        }
    }
}
