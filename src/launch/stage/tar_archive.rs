//! Unpacking a tar archive: all of it, or an error that names the cause.

use std::fs::{self, File};
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use nix::sys::stat::Mode;
use tar::{Archive, Entry, EntryType};

use super::about;
use super::interruptible::open;
use super::member_path::{check_parent, inside, vacate};
use super::pax_sparse::SparseFile;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// GNU tar's type for a directory of an incremental backup.
const DUMPED_DIRECTORY: u8 = b'D';

/// As with `tar`, the contents and not the name say whether it is compressed.
pub fn unpack(source: &Path, target: &Path) -> io::Result<()> {
    let mut file = open(source)?;
    let stream: Box<dyn Read> = if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    fs::create_dir(target)?;
    let (target, mut archive) = (target.canonicalize()?, Archive::new(stream));
    let (mut directories, mut last) = (Vec::new(), None::<PathBuf>);
    for entry in archive.entries()? {
        let mut entry = entry.map_err(|why| match &last {
            Some(name) => {
                io::Error::other(format!("it is damaged after {}: {why}", name.display()))
            }
            None => io::Error::other(format!("it is neither tar nor gzipped tar: {why:.80}")),
        })?;
        let name = last.insert(entry.path()?.into_owned());
        let kind = entry.header().entry_type();
        if kind.is_dir() || kind.as_byte() == DUMPED_DIRECTORY {
            // One that cannot be written to gets its mode when it is full.
            directories.push(entry);
        } else {
            unpack_member(&mut entry, name, &target).map_err(|why| about(name, why))?;
        }
    }
    directories.sort_by(|one, other| other.path_bytes().cmp(&one.path_bytes()));
    for mut entry in directories {
        let name = entry.path()?.into_owned();
        unpack_member(&mut entry, &name, &target).map_err(|why| about(&name, why))?;
    }
    check_end(archive.into_inner())
}

/// gzip's checksum comes after tar's end. And tar stops at the first block of zeros, wherever it is.
fn check_end(mut rest: impl Read) -> io::Result<()> {
    let (mut chunk, mut is_marked) = (vec![0; 64 << 10], false);
    loop {
        match rest.read(&mut chunk)? {
            0 if is_marked => return Ok(()),
            0 => return Err(io::Error::other("it is cut short: the mark of its end is missing")),
            count if chunk[..count].iter().all(|&byte| byte == 0) => is_marked = true,
            _ => {
                let why = "data follows the mark of its end: it is damaged, or is several archives joined";
                return Err(io::Error::other(why));
            }
        }
    }
}

fn unpack_member(entry: &mut Entry<impl Read>, name: &Path, target: &Path) -> io::Result<()> {
    let (kind, mode) =
        (entry.header().entry_type(), entry.header().mode().unwrap_or(0o644) & 0o777);
    if kind.is_pax_global_extensions() {
        return Ok(());
    }
    if let Some(sparse) = SparseFile::of(entry)? {
        let file = File::create_new(vacate(target, sparse.name.as_deref().unwrap_or(name))?)?;
        sparse.write(entry, &file)?;
        return file.set_permissions(PermissionsExt::from_mode(mode));
    }
    let path = inside(target, name)?;
    match kind {
        EntryType::Link => {
            let original = inside(target, &entry.link_name()?.ok_or(ErrorKind::InvalidData)?)?;
            // A file that was named twice is stored as a link to itself.
            if original != path {
                check_parent(target, &original)?;
                fs::hard_link(original, vacate(target, name)?)?;
            }
            Ok(())
        }
        EntryType::Fifo => {
            Ok(nix::unistd::mkfifo(&vacate(target, name)?, Mode::from_bits_truncate(mode))?)
        }
        EntryType::Regular
        | EntryType::Continuous
        | EntryType::GNUSparse
        | EntryType::Directory
        | EntryType::Symlink => entry.unpack_in(target).map(drop),
        _ if kind.as_byte() == DUMPED_DIRECTORY => {
            fs::create_dir_all(vacate(target, name)?)?;
            fs::set_permissions(path, PermissionsExt::from_mode(mode))
        }
        _ => Err(io::Error::other(format!(
            "it is a device, or another kind of member that cannot be staged (type `{}`)",
            kind.as_byte().escape_ascii()
        ))),
    }
}
