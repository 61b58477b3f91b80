//! `--on-checkpoint` and `--on-end`: the user's own lines for the shell.

pub mod at_end;
pub mod at_milestones;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use ddpl_shared::text::duration::brief;
use ddpl_shared::text::shell_line;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::control::TOKEN_VARIABLE;
use super::output::Output;
use crate::cluster::slurm::variables;

/// How long the commands together may keep a job whose work is over, and whose GPUs are idle.
pub const END_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// The same for a job that is to go on in another run.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const QUIET_WAIT: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Returns the test of whether a wait at the job's end is over. It tells the user of a long one.
pub(super) fn waiting_for<'a>(
    option: &'a str,
    timeout: Duration,
    output: &'a mut Output,
    is_interrupted: &'a dyn Fn() -> bool,
) -> impl FnMut(Duration) -> bool + 'a {
    let mut has_told = false;
    move |spent| {
        if spent > QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
            output.say(&format!("waiting up to {} for {option}", brief(timeout)));
        }
        spent > timeout || is_interrupted()
    }
}

/// Its output goes to ddpl's stderr. The error does not quote the line, which may hold a secret.
fn run(
    line: &str,
    values: &[(&str, &str)],
    mut is_late: impl FnMut(Duration) -> bool,
) -> Result<(), String> {
    let mut command = Command::new("/bin/sh");
    command.arg("-c").arg(shell_line::fill(line, "DDPL_", values));
    command.stdin(Stdio::null()).stdout(io::stderr()).process_group(0).env_remove(TOKEN_VARIABLE);
    // A job that it submits would take this step's variables for options.
    let job = env::var("SLURM_JOB_ID").unwrap_or_default();
    for (name, value) in env::vars_os() {
        let (text, value) = (name.to_string_lossy(), value.to_string_lossy());
        if !text.ends_with("_VISIBLE_DEVICES") && variables::is_of_job(&job, &text, &value) {
            command.env_remove(name);
        }
    }
    let (mut child, start) =
        (command.spawn().map_err(|why| format!("could not start: {why}"))?, Instant::now());
    loop {
        match child.try_wait().map_err(|why| format!("could not be waited for: {why}"))? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(format!("failed ({status})")),
            None if is_late(start.elapsed()) => break,
            None => thread::sleep(CHECK_INTERVAL),
        }
    }
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    Err(format!("was cut off after {}; have it submit long work as a job", brief(start.elapsed())))
}
