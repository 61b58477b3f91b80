//! Which files of a cache are worth carrying.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What an archive may hold before it is compressed.
pub const MAX_BYTES: u64 = 512 << 20;
/// For a file's header in the archive, its name and its padding.
const BYTES_PER_FILE: u64 = 2048;

/// The order is by age, with the oldest first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CachedFile {
    modified: (i64, i64),
    pub bytes: u64,
    /// It is relative to the cache.
    pub name: PathBuf,
}

pub type Listing = BTreeSet<CachedFile>;

impl CachedFile {
    pub fn new(name: PathBuf, found: &Metadata) -> Self {
        Self { modified: (found.mtime(), found.mtime_nsec()), bytes: found.len(), name }
    }
}

/// The newest files that fit in an archive. Empty ones are locks, which every start touches.
pub fn list(cache: &Path) -> Listing {
    let (mut all, mut directories) = (Listing::new(), vec![PathBuf::new()]);
    while let Some(inner) = directories.pop() {
        for entry in fs::read_dir(cache.join(&inner)).into_iter().flatten().flatten() {
            let name = inner.join(entry.file_name());
            match entry.metadata() {
                Ok(found) if found.is_dir() => directories.push(name),
                Ok(found) if found.is_file() && found.len() > 0 => {
                    all.insert(CachedFile::new(name, &found));
                }
                _ => {}
            }
        }
    }
    let mut room = MAX_BYTES;
    let fits = |file: &CachedFile| {
        let left = room.checked_sub(file.bytes.saturating_add(BYTES_PER_FILE));
        left.inspect(|left| room = *left).is_some()
    };
    all.into_iter().rev().filter(fits).collect()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn the_newest_files_that_fit_are_listed() {
        let cache = tempfile::tempdir().unwrap();
        let third = MAX_BYTES / 3;
        let oldest_first = [("a", 1), ("b", third), ("c", third), ("d", third), ("e", MAX_BYTES)];
        for (second, (name, bytes)) in (0..).zip(oldest_first) {
            let file = fs::File::create(cache.path().join(name)).unwrap();
            file.set_len(bytes).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(second)).unwrap();
        }
        let names = Vec::from_iter(list(cache.path()).into_iter().map(|file| file.name));
        assert_eq!(names, ["a", "c", "d"].map(PathBuf::from));
    }
}
