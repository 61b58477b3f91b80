//! The archive: a gzipped tar of whole files, of which nothing is used until its checksum has passed.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use ddpl_shared::run_dir::{files, names};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use nix::fcntl::OFlag;

use super::listing::{self, CachedFile, Listing, MAX_BYTES};
use super::old_paths;

/// The C++ compiler writes these in place, and a kill leaves them so. All else is renamed when whole.
fn is_half_linked(file: &File, listed: &CachedFile) -> bool {
    if !listed.name.extension().is_some_and(|it| it == "so" || it == "o") {
        return false;
    }
    let mut header = [0; 64];
    let _ = file.read_at(&mut header, 0);
    let number = |at: usize, bytes: usize| {
        header[at..at + bytes].iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
    };
    // The last two things to be written are ELF's header, and the table of sections that ends the file.
    let end = number(0x28, 8).saturating_add(number(0x3a, 2) * number(0x3c, 2));
    header[0] == 0 || (header.starts_with(b"\x7fELF\x02\x01") && end > listed.bytes)
}

/// Returns whether it has replaced the archive. It gives up if a file changes while it is read.
pub fn pack(
    cache: &Path,
    listing: &Listing,
    archive: &Path,
    is_wanted: impl Fn() -> bool,
) -> io::Result<bool> {
    let staged = files::stage(archive, &[], files::PRIVATE_MODE)?;
    let writer = BufWriter::with_capacity(1 << 20, staged.as_file());
    let mut builder = tar::Builder::new(GzEncoder::new(writer, Compression::fast()));
    for listed in listing {
        let Ok(file) = File::open(cache.join(&listed.name)) else { continue };
        let is_as_listed = || {
            file.metadata().is_ok_and(|now| CachedFile::new(listed.name.clone(), &now) == *listed)
        };
        if !is_as_listed() || is_half_linked(&file, listed) {
            continue;
        }
        let mut header = tar::Header::new_gnu();
        header.set_size(listed.bytes);
        header.set_mode(file.metadata()?.mode() & 0o700);
        builder.append_data(&mut header, &listed.name, (&file).take(listed.bytes))?;
        if !is_as_listed() || !is_wanted() {
            return Ok(false);
        }
    }
    // It needs no sync, since the checksum finds what a crash has lost.
    files::write_back(builder.into_inner()?.finish()?.into_inner()?)?;
    staged.persist(archive)?;
    Ok(true)
}

/// The workers will run what is in it, and others may be able to write to the run directory.
fn open_own(archive: &Path) -> io::Result<File> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags.bits()).open(archive)?;
    let (found, user) = (file.metadata()?, Path::new("/proc/self").metadata()?.uid());
    if found.is_file() && found.uid() == user && found.mode() & 0o077 == 0 {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a file that is yours alone"))
    }
}

fn extract(file: File, target: &Path) -> io::Result<()> {
    let mut archive = tar::Archive::new(GzDecoder::new(file).take(2 * MAX_BYTES));
    // A full cache keeps its newest files, and these are the run's.
    archive.set_preserve_mtime(false);
    for entry in archive.entries()? {
        let mut entry = entry?;
        if !entry.header().entry_type().is_file() || !entry.unpack_in(target)? {
            return Err(ErrorKind::InvalidData.into());
        }
    }
    // gzip's checksum comes after tar's end.
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    if rest.limit() == 0 { Err(ErrorKind::FileTooLarge.into()) } else { Ok(()) }
}

/// Returns the files that it has put in the cache. Other jobs may be using that, so each is renamed.
pub fn unpack(archive: &Path, cache: &Path) -> io::Result<Listing> {
    if !names::exists(archive)? {
        return Ok(Listing::new());
    }
    let file = open_own(archive)?;
    let unpacked = files::private_temporary_directory("unpack-", cache.parent().unwrap_or(cache))?;
    // tar's own message may quote the damaged bytes.
    extract(file, unpacked.path()).map_err(|why| match files::is_lack_of_room(&why) {
        true => io::Error::other("the node's disk has no room for it"),
        false => io::Error::other("it is damaged, or cannot be read"),
    })?;
    for file in listing::list(unpacked.path()) {
        old_paths::mend(unpacked.path(), &file.name, cache)?;
    }
    let listing = listing::list(unpacked.path());
    for file in &listing {
        let path = cache.join(&file.name);
        files::create_private_directories(path.parent().unwrap_or(cache))?;
        fs::rename(unpacked.path().join(&file.name), path)?;
    }
    Ok(listing)
}
