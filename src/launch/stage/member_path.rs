//! Where a member of an archive goes, which is never outside the target.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

/// As with `tar` and `unzip`, a leading slash is dropped.
pub fn inside(target: &Path, name: &Path) -> io::Result<PathBuf> {
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other("a member's name must not contain `..`"));
    }
    let parts = name.components().filter(|part| matches!(part, Component::Normal(_)));
    Ok(target.components().chain(parts).collect())
}

/// An earlier member may be a link that leads elsewhere.
pub fn check_parent(target: &Path, path: &Path) -> io::Result<()> {
    let mut existing = path.ancestors().skip(1).filter_map(|parent| parent.canonicalize().ok());
    if existing.next().is_some_and(|real| real.starts_with(target)) || path == target {
        Ok(())
    } else {
        Err(io::Error::other("a link leads it out of the archive's directory"))
    }
}

/// The place for a member, with its parents made and an earlier file of that name gone.
pub fn vacate(target: &Path, name: &Path) -> io::Result<PathBuf> {
    let path = inside(target, name)?;
    check_parent(target, &path)?;
    fs::create_dir_all(path.parent().unwrap_or(target))?;
    let _ = fs::remove_file(&path);
    Ok(path)
}
