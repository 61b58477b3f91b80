//! Files as memory, so that the workers of a node share one copy.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use ddpl_shared::error::{Context, Result};

use super::memory;

/// A mapped file, or what was unpacked from one.
pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

pub fn map(path: &Path) -> Result<Bytes> {
    // A private mapping shares the same pages, and FUSE without a cache refuses any other.
    let options = memmap2::MmapOptions::new();
    // SAFETY: the bytes are only ever read as numbers, after the file's length was checked. If the
    // file is rewritten under a job, the job reads other numbers or gets SIGBUS.
    let mapped = File::open(path).and_then(|file| unsafe { options.map_copy_read_only(&file) });
    if mapped.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
        return Err(memory::no_room_to_map(
            path,
            path.metadata().map_or(0, |metadata| metadata.len()),
        ));
    }
    Ok(Arc::new(mapped.or_input(format_args!("cannot read {}", path.display()))?))
}
