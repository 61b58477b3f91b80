//! The user's own directory on a node's disk, for compilers' caches and staged data.

use std::env;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};

/// `TMPDIR` may be inside a project, whose source this must not be taken for.
pub fn mark_as_cache(directory: &Path) -> io::Result<()> {
    std::fs::write(directory.join("CACHEDIR.TAG"), "Signature: 8a477f597d28d172789f06886806bc55\n")
}

/// Other users can write to /tmp, so a directory that is there already must prove to be private.
fn own_directory(base: &Path) -> io::Result<PathBuf> {
    let user = Path::new("/proc/self").metadata()?.uid();
    let path = base.join(format!("ddpl-user-{user}"));
    let made = DirBuilder::new().mode(0o700).create(&path);
    let found = path.symlink_metadata().map_err(|missing| made.err().unwrap_or(missing))?;
    match found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 {
        true => mark_as_cache(&path).map(|()| path),
        false => Err(io::Error::other(format!("{} is not yours alone", path.display()))),
    }
}

/// A `TMPDIR` may exist only on the login node.
pub fn find() -> io::Result<PathBuf> {
    let given = ["SLURM_TMPDIR", "TMPDIR"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let mut existing = given.filter(|it| it.is_absolute() && it.is_dir());
    own_directory(&existing.next().unwrap_or("/tmp".into()))
}

/// By host, in case the disk is a shared one. Triton loads libraries from its cache.
pub fn for_caches(host: &str) -> Option<PathBuf> {
    let own = find()
        .ok()
        .filter(|it| statvfs(it).is_ok_and(|it| !it.flags().contains(FsFlags::ST_NOEXEC)))?;
    let path = own.join(format!("cache-{host}"));
    std::fs::create_dir_all(&path).ok().map(|()| path)
}
