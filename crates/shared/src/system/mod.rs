//! What Linux tells and does: processes, memory, clocks and libraries.

pub mod job_memory;
pub mod open_files;
pub mod procfs;
pub mod shared_library;
pub mod subprocess;
pub mod suspend_aware_clock;
