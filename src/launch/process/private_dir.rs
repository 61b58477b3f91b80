//! A directory that only the user can reach, for the channels' sockets and the Python package.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use ddpl_shared::run_dir::{RunDir, files, names};
use tempfile::{TempDir, TempPath};

use super::program::ProgramKind;
use super::{own_binary, python};
use crate::launch::compile_cache::place;
use crate::launch::{Launch, local_disk};

/// A socket's path may have 107 bytes.
const MAX_TEMP_DIR_BYTES: usize = 80;

pub struct PrivateDir {
    directory: TempDir,
    /// ddpl's own entries, which go before the user's.
    pub python_path: Option<OsString>,
    /// They lie outside this directory, and are kept for later runs.
    pub caches: Option<PathBuf>,
    /// The trainer in a container runs from this copy.
    pub own_binary: Option<TempPath>,
}

impl PrivateDir {
    /// Call it before the loop starts: peers would take a slow file system for silence.
    pub fn create(launch: &Launch, host: &str, run_dir: &RunDir) -> io::Result<Self> {
        let program = &launch.program;
        let create = |parent: PathBuf| files::private_temporary_directory("ddpl-", &parent);
        // A job's TMPDIR can be too long for a socket, or exist only on the login node. It can also
        // be on the shared disk, which the loop must not touch.
        let is_fit = |path: &PathBuf| {
            path.as_os_str().len() <= MAX_TEMP_DIR_BYTES
                && path.is_absolute()
                && local_disk::is_local(path)
        };
        let directory = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()]
            .into_iter()
            .filter(is_fit)
            .find_map(|path| create(path).ok())
            .map_or_else(|| create("/tmp".into()), Ok)?;
        local_disk::mark_as_cache(directory.path())?;
        let python_path = (program.kind != ProgramKind::Trainer)
            .then(|| python::unpack(directory.path(), program.options.has_python_hook))
            .transpose()?;
        let caches = python_path.as_ref().and_then(|_| place::directory(launch, host));
        let own_binary = match (program.kind, &program.container) {
            (ProgramKind::Trainer, Some(_)) if local_disk::allows_programs(directory.path()) => {
                Some(own_binary::copy_into(directory.path())?)
            }
            (ProgramKind::Trainer, Some(_)) => {
                names::create_directories(&run_dir.all_logs())?;
                Some(own_binary::copy_into(&run_dir.all_logs())?)
            }
            _ => None,
        };
        Ok(Self { directory, python_path, caches, own_binary })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn imports(&self) -> PathBuf {
        self.directory.path().join("imports")
    }

    pub fn store_socket(&self) -> PathBuf {
        self.directory.path().join("store")
    }

    pub fn socket(&self, attempt: u32, worker: usize) -> PathBuf {
        self.directory.path().join(format!("{attempt}-{worker}"))
    }
}
