//! Doing without the file that ddpl was started from.
//!
//! The kernel reads a program's pages when they are first needed. On a shared disk that would wait
//! in a stall, and end in SIGBUS once another node has replaced the file.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, io};

use ddpl_shared::system::subprocess::OWN_BINARY;
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use tempfile::TempPath;

use crate::launch::local_disk;

/// Starts this command again from a copy in memory, unless the binary is on this node's own disk.
/// Keepers and the trainer then come from that copy too. It returns only if it does not.
pub fn leave_shared_disk() -> io::Result<()> {
    let mut words = env::args_os();
    let called = words.next().unwrap_or_default();
    // Otherwise a copy would go by the number of its descriptor, in `ps` and for `pkill`.
    let name = Path::new(&called).file_name().unwrap_or_default();
    let _ = nix::sys::prctl::set_name(&CString::new(name.as_encoded_bytes())?);
    if local_disk::is_local(OWN_BINARY.as_ref()) {
        return Ok(());
    }
    // Kernels from 6.3 on may need the second flag, and older ones refuse it.
    let executable = MFdFlags::MFD_CLOEXEC | MFdFlags::from_bits_retain(libc::MFD_EXEC);
    let copy =
        memfd_create("ddpl", executable).or_else(|_| memfd_create("ddpl", MFdFlags::MFD_CLOEXEC));
    let mut copy = File::from(copy?);
    io::copy(&mut File::open(OWN_BINARY)?, &mut copy)?;
    Err(Command::new(format!("/proc/self/fd/{}", copy.as_raw_fd())).arg0(called).args(words).exec())
}

/// A container can be given only a file that has a name.
pub fn copy_into(directory: &Path) -> io::Result<TempPath> {
    let copy = tempfile::Builder::new().prefix(".ddpl-").tempfile_in(directory)?.into_temp_path();
    std::fs::copy(OWN_BINARY, &copy)?;
    Ok(copy)
}
