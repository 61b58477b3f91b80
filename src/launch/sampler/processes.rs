//! The CPU time and the I/O of each worker's tree of processes.

use std::collections::HashMap;
use std::fs;

use ddpl_shared::system::procfs::{self, ThreadTimes};

use crate::cluster::cpus;
use crate::performance::sample::ProcessUse;

/// The counters at the last look, by thread. A process's own would leave out the waits for a CPU,
/// and take in those of children that end.
#[derive(Default)]
pub struct ProcessMeter(HashMap<i32, Counters>);

#[derive(Clone, Copy, Default)]
struct Counters {
    times: ThreadTimes,
    bytes: [u64; 2],
}

impl ProcessMeter {
    /// Returns what each rank has used since the last call. Each is given with its keeper.
    pub fn measure(&mut self, keepers: &[(u32, i32)]) -> Vec<(u32, ProcessUse)> {
        let earlier = std::mem::take(&mut self.0);
        let of_worker = |&(rank, keeper): &(u32, i32)| {
            let allowed = cpus::allowed_for(keeper);
            let cpus = (allowed.first().copied().unwrap_or(0), allowed.len());
            let mut used = ProcessUse { cpus, ..ProcessUse::default() };
            for process in procfs::tree(keeper) {
                for thread in process.threads {
                    let directory = procfs::thread_directory(process.pid, thread);
                    // Through the network too, and from the cache.
                    let io = fs::read_to_string(directory.join("io")).unwrap_or_default();
                    let bytes = ["rchar:", "wchar:"]
                        .map(|name| procfs::number_after(&io, name).unwrap_or(0));
                    let now = Counters { times: procfs::thread_times(&directory), bytes };
                    let before = earlier.get(&thread).copied().unwrap_or_default();
                    self.0.insert(thread, now);
                    let running = (now.times.running - before.times.running).max(0.0);
                    let runnable = running + (now.times.waiting - before.times.waiting).max(0.0);
                    used.running += running;
                    used.runnable += runnable;
                    used.runnable_in_leaves += if process.has_children { 0.0 } else { runnable };
                    used.bytes_read += now.bytes[0].saturating_sub(before.bytes[0]);
                    used.bytes_written += now.bytes[1].saturating_sub(before.bytes[1]);
                }
            }
            (rank, used)
        };
        keepers.iter().map(of_worker).collect()
    }
}
