//! How much of the disk some files take.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A directory with more holds a data set, and a shared disk would take minutes to list it.
const MAX_ENTRIES: usize = 20_000;

#[derive(Default)]
pub struct Usage {
    /// A file with several names counts once.
    pub bytes: u64,
    /// The part that removing them would free, since it has no name elsewhere.
    pub unshared_bytes: u64,
    /// There was more than was looked at.
    pub is_partial: bool,
}

impl Usage {
    pub fn of<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let (mut usage, mut names_seen) = (Self::default(), HashMap::new());
        let mut queue = Vec::from_iter(paths.into_iter().map(PathBuf::from));
        let mut room = MAX_ENTRIES;
        while let Some(path) = queue.pop() {
            let Ok(found) = path.symlink_metadata() else { continue };
            if found.is_dir() {
                let before = queue.len();
                let entries = fs::read_dir(path).into_iter().flatten().flatten();
                queue.extend(entries.take(room).map(|entry| entry.path()));
                room -= queue.len() - before;
                continue;
            }
            let names = names_seen.entry((found.dev(), found.ino())).or_insert(0);
            *names += 1;
            usage.bytes += if *names == 1 { found.len() } else { 0 };
            usage.unshared_bytes += if *names == found.nlink() { found.len() } else { 0 };
        }
        Self { is_partial: room == 0, ..usage }
    }
}
