//! Writing files so that a kill at any moment leaves them whole.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use tempfile::{NamedTempFile, TempDir};

use super::names;

pub const PARTIAL_PREFIX: &str = ".ddpl-partial-";
/// Narrowed by the umask, as for any new file.
pub const ORDINARY_MODE: u32 = 0o666;
/// For whatever holds the user's arguments, or the text of a file of theirs.
pub const PRIVATE_MODE: u32 = 0o600;
pub const PRIVATE_DIRECTORY_MODE: u32 = 0o700;

fn parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(ErrorKind::InvalidInput)?;
    names::create_directories(parent)?;
    Ok(parent)
}

/// Writes a hidden file beside `path`, because a rename works only within one file system.
pub fn stage(path: &Path, bytes: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let mut file = tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(parent(path)?)?;
    file.as_file_mut().write_all(bytes)?;
    write_back(file.as_file())?;
    Ok(file)
}

/// NFS takes a write into its cache, and tells of a full disk only when a descriptor is closed.
/// Unlike a sync, this costs a local disk nothing.
pub fn write_back(file: &File) -> io::Result<()> {
    Ok(nix::unistd::close(file.try_clone()?)?)
}

pub fn is_lack_of_room(error: &io::Error) -> bool {
    [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&error.kind())
}

/// Like [`stage`], but waits until the file is on the disk.
pub fn stage_synced(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<NamedTempFile> {
    let file = stage(path, &[], ORDINARY_MODE)?;
    let mut writer = BufWriter::with_capacity(1 << 20, file.as_file());
    write(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    Ok(file)
}

/// Replaces a file without the cost of a sync, so nothing may depend on it after a crash.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    Ok(stage(path, bytes, ORDINARY_MODE)?.persist(path).map(drop)?)
}

/// Like [`replace`], for a file that only the user may read.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    Ok(stage(path, bytes, PRIVATE_MODE)?.persist(path).map(drop)?)
}

/// Like [`publish`], for a file that only the user may read.
pub fn publish_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = stage(path, bytes, PRIVATE_MODE)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_directory(parent(path)?)
}

/// Those above it that are missing become private too.
pub fn create_private_directories(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE_DIRECTORY_MODE).create(path)
}

pub fn private_temporary_directory(prefix: &str, parent: &Path) -> io::Result<TempDir> {
    let private = Permissions::from_mode(PRIVATE_DIRECTORY_MODE);
    tempfile::Builder::new().prefix(prefix).permissions(private).tempdir_in(parent)
}

pub fn publish(path: &Path, bytes: &[u8]) -> io::Result<()> {
    publish_if(path, |file| file.write_all(bytes), || Ok(()))
}

/// Writes, syncs and renames, unless `may_publish` objects just before the rename.
pub fn publish_if(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    may_publish: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let file = stage_synced(path, write)?;
    may_publish()?;
    file.persist(path)?;
    sync_directory(parent(path)?)
}

pub fn sync_directory(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems cannot sync a directory.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        synced => synced,
    }
}

/// Removes a file or a directory. One that is not there is no error.
pub fn remove(path: &Path) -> io::Result<()> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Removes what killed writers left in `directory`.
pub fn remove_partial(directory: &Path) {
    for name in names::list(directory).unwrap_or_default() {
        if name.as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes()) {
            let _ = remove(&directory.join(name));
        }
    }
}

pub fn append(path: &Path) -> io::Result<File> {
    parent(path)?;
    OpenOptions::new().read(true).append(true).create(true).open(path)
}

/// Opens a file of lines for appending, and ends a last line that a kill cut short.
pub fn append_lines(path: &Path) -> io::Result<File> {
    let mut file = append(path)?;
    let mut last = *b"\n";
    if let Some(at) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, at)?;
    }
    if last != *b"\n" {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

/// When it succeeds, other nodes can read the line.
pub fn append_line(path: &Path, line: &[u8]) -> io::Result<()> {
    let mut file = append_lines(path)?;
    file.write_all(line)?;
    write_back(&file)
}

pub fn is_this_users(path: &Path) -> bool {
    let owner = |path: &Path| path.metadata().ok().map(|metadata| metadata.uid());
    owner(path).is_some_and(|user| Some(user) == owner("/proc/self".as_ref()))
}

/// The contents, or nothing if there is no such file.
pub fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // This node may only remember that the file was not there.
            if names::exists(path)? { fs::read(path).map(Some) } else { Ok(None) }
        }
        read => read.map(Some),
    }
}
