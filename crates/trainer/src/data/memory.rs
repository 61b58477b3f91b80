//! Data that does not fit in memory, which is no fault of its file.

use std::env;
use std::path::Path;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::system::{job_memory, procfs};
use ddpl_shared::text::byte_size;

/// Deflate packs no tighter, so a larger size is a damaged header's.
const MAX_PACKING: u64 = 1032;

pub fn no_room_to_map(path: &Path, bytes: u64) -> Error {
    let path = path.display();
    let size = byte_size(bytes);
    Error::input(format_args!("too little memory: mapping {path} needs {size} of address space"))
        .help("raise `ulimit -v`; on a login node, submit with --no-check")
}

/// Room for what is packed in `path`, with a byte to spare for finding its end.
pub fn room_to_unpack(path: &Path, packed: u64, bytes: u64) -> Result<Vec<u8>> {
    let mut room = Vec::new();
    // Past a cgroup's limit the allocation succeeds, and the kernel then kills the process.
    let workers: u64 =
        env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok()).unwrap_or(1);
    let on_node = (procfs::own_memory() + bytes).saturating_mul(workers);
    let limit = job_memory::cgroup_limit().filter(|&limit| on_node > limit);
    if bytes / MAX_PACKING > packed
        || (limit.is_none() && room.try_reserve_exact(bytes as usize + 1).is_ok())
    {
        return Ok(room);
    }
    let limit = match limit {
        Some(limit) => format!(
            ", which makes {} on this node, and the limit is {}",
            byte_size(on_node),
            byte_size(limit)
        ),
        None => String::new(),
    };
    let path = path.display();
    let size = byte_size(bytes);
    Err(Error::input(format_args!("too little memory: unpacking {path} needs {size} in each worker{limit}"))
        .help("raise --mem or `ulimit -v` and `-d`; or store it unpacked, with numpy.savez or gunzip, and a node's workers share one copy"))
}
