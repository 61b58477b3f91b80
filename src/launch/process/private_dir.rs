//! A directory that only the user can reach, for the channels' sockets and the Python package.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::program::{Program, ProgramKind};
use super::python;
use crate::launch::local_disk;

/// A socket's path may have 107 bytes.
const MAX_TEMP_DIR_BYTES: usize = 80;

pub struct PrivateDir {
    directory: TempDir,
    /// ddpl's own entries, which go before the user's.
    pub python_path: Option<OsString>,
    /// Beside it, and kept for later runs.
    pub caches: Option<PathBuf>,
}

impl PrivateDir {
    /// Call it before the loop starts: peers would take a slow file system for silence.
    pub fn create(program: &Program, host: &str) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("ddpl-").permissions(PermissionsExt::from_mode(0o700));
        // A job's TMPDIR can be too long for a socket, or exist only on the login node.
        let preferred = Some(std::env::temp_dir())
            .filter(|path| path.as_os_str().len() <= MAX_TEMP_DIR_BYTES && path.is_absolute());
        let directory = preferred
            .and_then(|path| builder.tempdir_in(path).ok())
            .map_or_else(|| builder.tempdir_in("/tmp"), Ok)?;
        local_disk::mark_as_cache(directory.path())?;
        let python_path = (program.kind != ProgramKind::Trainer)
            .then(|| python::unpack(directory.path(), program.options.has_python_hook))
            .transpose()?;
        let caches = python_path.as_ref().and_then(|_| local_disk::for_caches(host));
        Ok(Self { directory, python_path, caches })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn imports(&self) -> PathBuf {
        self.directory.path().join("imports")
    }

    pub fn socket(&self, attempt: u32, worker: usize) -> PathBuf {
        self.directory.path().join(format!("{attempt}-{worker}"))
    }
}
