//! Unpacking a zip archive: all of it, or an error that names the cause.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use zip::ZipArchive;
use zip::read::ZipFile;

use super::about;
use super::interruptible::open;
use super::member_path::vacate;

const MAX_LINK_BYTES: u64 = 4096;
const DIRECTORY_ENTRY_MAGIC: &[u8] = b"PK\x01\x02";

pub fn unpacked_size(source: &Path) -> io::Result<u64> {
    let size = ZipArchive::new(open(source)?)?.decompressed_size();
    Ok(size.map_or(0, |size| size.try_into().unwrap_or(u64::MAX)))
}

pub fn unpack(source: &Path, target: &Path) -> io::Result<()> {
    let mut archive = ZipArchive::new(open(source)?)?;
    let listed = count_members(source, archive.central_directory_start())?;
    if listed != archive.len() {
        return Err(io::Error::other(format!(
            "it lists {listed} members, of which {} can be read: a name occurs twice, or it has too many for a zip without Zip64",
            archive.len()
        )));
    }
    fs::create_dir(target)?;
    let (target, mut modes) = (target.canonicalize()?, Vec::new());
    for index in 0..archive.len() {
        let name = name_of(&archive.by_index_raw(index)?)?;
        let member = archive.by_index(index).map_err(io::Error::other);
        let unpacked = member.and_then(|mut member| unpack_member(&mut member, &name, &target));
        modes.extend(unpacked.map_err(|why| about(name.as_ref(), why))?);
    }
    // Inner ones first, since a directory's mode may close it.
    modes.sort();
    for (path, mode) in modes.into_iter().rev() {
        fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
    }
    Ok(())
}

/// Many programs write UTF-8 and do not say so, and some on Windows write backslashes.
fn name_of(member: &ZipFile<impl Read>) -> io::Result<String> {
    let name = match str::from_utf8(member.name_raw()) {
        Ok(name) => name.into(),
        Err(_) => member.name()?,
    };
    Ok(if name.contains('/') { name.into_owned() } else { name.replace('\\', "/") })
}

/// Returns a directory's path and mode, which it gets when it is full.
fn unpack_member(
    member: &mut ZipFile<impl Read>,
    name: &str,
    target: &Path,
) -> io::Result<Option<(PathBuf, u32)>> {
    let path = vacate(target, name.as_ref())?;
    let mode = member.unix_mode().map(|mode| mode & 0o777).filter(|&mode| mode != 0);
    if name.ends_with('/') {
        fs::create_dir_all(&path)?;
        return Ok(mode.map(|mode| (path, mode)));
    }
    if member.is_symlink() {
        let mut original = Vec::new();
        member.take(MAX_LINK_BYTES).read_to_end(&mut original)?;
        return symlink(OsString::from_vec(original), path).map(|()| None);
    }
    let mut file = File::create_new(path)?;
    io::copy(member, &mut file)?;
    if let Some(mode) = mode {
        file.set_permissions(PermissionsExt::from_mode(mode))?;
    }
    Ok(None)
}

/// The crate believes the count at the archive's end, which has 16 bits, and keeps one of each name.
fn count_members(source: &Path, start: u64) -> io::Result<usize> {
    let (mut file, mut header, mut count) = (open(source)?, [0; 46], 0);
    file.seek(SeekFrom::Start(start))?;
    while file.read_exact(&mut header).is_ok() && header.starts_with(DIRECTORY_ENTRY_MAGIC) {
        // Those of its name, its extra field and its comment.
        let lengths = [28, 30, 32].map(|at| u16::from_le_bytes([header[at], header[at + 1]]));
        file.seek_relative(lengths.into_iter().map(i64::from).sum())?;
        count += 1;
    }
    Ok(count)
}
