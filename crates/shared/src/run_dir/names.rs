//! Looking for files that another node has made.
//!
//! A client of a network file system remembers for up to a minute that a name was not there. A
//! listing of the parent asks the server. After one, NFS forgets at once, and FUSE in its own time.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, absolute};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::text::duration::brief;

/// Longer than any common client keeps a name.
const CACHE_TIMEOUT: Duration = Duration::from_secs(90);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// The names in a directory, which are none if it does not exist.
pub fn list(directory: &Path) -> io::Result<Vec<OsString>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) if !exists(directory)? => return Ok(Vec::new()),
        Err(_) => fs::read_dir(directory)?,
        Ok(entries) => entries,
    };
    entries.map(|entry| Ok(entry?.file_name())).collect()
}

/// After `true`, this node can open the path.
pub fn exists(path: &Path) -> io::Result<bool> {
    let path = absolute(path)?;
    let start = Instant::now();
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return path.try_exists();
    };
    while path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        // A parent that may not be listed leaves only the cache's word.
        if !list(parent).is_ok_and(|names| names.iter().any(|listed| listed == name)) {
            return Ok(false);
        }
        if start.elapsed() > CACHE_TIMEOUT {
            return Err(not_seen(&path));
        }
        if path.symlink_metadata().is_err() {
            thread::sleep(RETRY_INTERVAL);
        }
    }
    path.try_exists()
}

/// Waits for a path that another node has seen, since some clients cache their listings too.
pub fn await_path(path: &Path) -> io::Result<()> {
    let start = Instant::now();
    while !exists(path)? {
        if start.elapsed() > CACHE_TIMEOUT {
            return Err(not_seen(path));
        }
        thread::sleep(RETRY_INTERVAL);
    }
    Ok(())
}

fn not_seen(path: &Path) -> io::Error {
    let path = path.display();
    let waited = brief(CACHE_TIMEOUT);
    io::Error::other(format!("this node still does not see {path} after {waited}"))
}

/// Tries twice, because other nodes may be making the same directories.
pub fn create_directories(path: &Path) -> io::Result<()> {
    match fs::create_dir_all(path) {
        Err(error) if [ErrorKind::AlreadyExists, ErrorKind::NotFound].contains(&error.kind()) => {
            exists(path)?;
            fs::create_dir_all(path)
        }
        created => created,
    }
}
