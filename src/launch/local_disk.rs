//! The user's own directory on a node's disk, for compilers' caches and staged data.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::sys::statfs::{self, FsType, statfs};
use nix::sys::statvfs::{FsFlags, statvfs};

const ZFS: FsType = FsType(0x2fc1_2fc1);

/// Whether the kernel knows it for a file system that needs no server. Any other counts as shared.
pub fn is_local(path: &Path) -> bool {
    let local = [
        statfs::EXT4_SUPER_MAGIC,
        statfs::XFS_SUPER_MAGIC,
        statfs::BTRFS_SUPER_MAGIC,
        statfs::TMPFS_MAGIC,
        statfs::OVERLAYFS_SUPER_MAGIC,
        ZFS,
    ];
    statfs(path).is_ok_and(|found| local.contains(&found.filesystem_type()))
}

pub fn allows_programs(path: &Path) -> bool {
    statvfs(path).is_ok_and(|found| !found.flags().contains(FsFlags::ST_NOEXEC))
}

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
    if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 {
        mark_as_cache(&path).map(|()| path)
    } else {
        Err(io::Error::other(format!("{} is not yours alone", path.display())))
    }
}

/// The best comes first. A `TMPDIR` may exist only on the login node.
fn bases() -> impl Iterator<Item = PathBuf> {
    let given = ["SLURM_TMPDIR", "TMPDIR"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    given.filter(|path| path.is_absolute() && path.is_dir()).chain(["/tmp".into()])
}

pub fn find() -> io::Result<PathBuf> {
    own_directory(&bases().next().unwrap_or_default())
}

/// For many small files, some of which are loaded as libraries. A shared disk is the last resort.
pub fn for_programs() -> Option<PathBuf> {
    let mut bases = Vec::from_iter(bases().filter(|base| allows_programs(base)));
    bases.sort_by_key(|base| !is_local(base));
    bases.iter().find_map(|base| own_directory(base).ok())
}
