//! `--node-check`: the user's test of a node, which its first task runs before it joins the job.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::system::subprocess::{self, is_executable, is_on_path};
use nix::sys::signal::SigSet;

use super::AgentContext;
use super::process::sys;

/// A file in the working directory needs no `./`.
pub fn find(program: &Path) -> Result<PathBuf> {
    if is_executable(program) {
        Ok(Path::new(".").join(program))
    } else if is_on_path(program.as_os_str()) {
        Ok(program.into())
    } else {
        Err(Error::input(format_args!("--node-check {} is no program", program.display()))
            .help("name an executable file, with no arguments; put those in a script"))
    }
}

/// Fails with what went wrong.
pub(super) fn run(AgentContext { placement, launch, .. }: AgentContext) -> Result<(), String> {
    let options = &launch.options;
    let Some(program) = options.node_check.as_ref().filter(|_| placement.local_task == 0) else {
        return Ok(());
    };
    let mut command = Command::new(program);
    sys::set_signals(command.process_group(0), SigSet::empty(), SigSet::empty());
    // The other nodes must still be waiting when it ends.
    let timeout = options.job.node_timeout.min(options.job.join_timeout / 2);
    subprocess::output(command, timeout).map(drop).map_err(|error| error.to_string())
}
