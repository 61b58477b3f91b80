//! The limit on a process's open files.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Raises it if it must, and returns how many may be open.
pub fn allow(wanted: usize) -> usize {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return wanted };
    let raised = soft.max(wanted as _).min(hard);
    setrlimit(Resource::RLIMIT_NOFILE, raised, hard).map_or(soft, |()| raised) as usize
}
