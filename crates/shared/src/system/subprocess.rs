//! Asking another program a short question.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{AccessFlags, Pid, access};
use wait_timeout::ChildExt;

use crate::text::duration::brief;

/// Always the running binary, even after an upgrade has replaced its file.
pub const OWN_BINARY: &str = "/proc/self/exe";
pub const MAX_OUTPUT_BYTES: u64 = 64 << 20;
const MAX_ERROR_BYTES: u64 = 2000;
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

pub fn find_on_path(name: &OsStr) -> Option<PathBuf> {
    // As for execvp. A job submitted with `--export=NONE` may have no PATH.
    env::split_paths(&env::var_os("PATH").unwrap_or("/bin:/usr/bin".into()))
        .map(|directory| directory.join(name))
        .find(|path| is_executable(path))
}

pub fn is_on_path(name: &OsStr) -> bool {
    find_on_path(name).is_some()
}

/// The user's Python. As with torchrun, `venv/bin/ddpl` means that environment's, active or not.
pub fn python() -> OsString {
    let fallback = || if is_on_path("python3".as_ref()) { "python3" } else { "python" }.into();
    let beside = || {
        let called = PathBuf::from(env::args_os().next()?);
        let prefix = called.parent().filter(|bin| !bin.as_os_str().is_empty())?.join("..");
        let is_environment =
            ["pyvenv.cfg", "conda-meta"].iter().any(|name| prefix.join(name).exists());
        let python = std::path::absolute(called.with_file_name("python3")).ok()?;
        (is_environment && is_executable(&python)).then(|| python.into())
    };
    env::var_os("PYTHON_EXEC").or_else(beside).unwrap_or_else(fallback)
}

/// What a command prints. The error names the command.
pub fn output(mut command: Command, timeout: Duration) -> io::Result<String> {
    let name = command.get_program().display().to_string();
    // Unlike a pipe, a file never fills, and is read to its end even if a grandchild holds it open.
    let file = || memfd_create("output", MFdFlags::MFD_CLOEXEC).map(File::from);
    let (stdout, stderr) = (file()?, file()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.spawn().map_err(|error| match error.kind() {
        kind @ ErrorKind::NotFound if !name.contains('/') => {
            io::Error::new(kind, format!("there is no {name} on the PATH"))
        }
        _ => io::Error::other(format!("cannot run {name}: {error}")),
    })?;
    // The wait is woken by CHLD, which whoever started ddpl may have left blocked.
    let _ = SigSet::from(Signal::SIGCHLD).thread_unblock();
    let Ok(Some(status)) = child.wait_timeout(timeout) else {
        // If it leads a group, that goes too. One that is stuck in the kernel is left behind.
        let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
        let _ = child.kill().and_then(|()| child.wait_timeout(KILL_TIMEOUT));
        let why = format!("{name} gave no answer in {}", brief(timeout));
        return Err(io::Error::new(ErrorKind::TimedOut, why));
    };
    if status.success() {
        return last_bytes(stdout, MAX_OUTPUT_BYTES);
    }
    let said = last_bytes(stderr, MAX_ERROR_BYTES)?;
    let said = if said.trim().is_empty() { last_bytes(stdout, MAX_ERROR_BYTES)? } else { said };
    Err(io::Error::other(format!("{name} failed ({status}): {}", said.trim())))
}

fn last_bytes(mut file: File, count: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(count)))?;
    file.take(count).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_does_not_end_is_killed_and_named() {
        let sleep = |seconds, timeout| {
            let mut command = Command::new("sleep");
            command.arg(seconds);
            output(command, Duration::from_secs(timeout)).map_err(|error| error.to_string())
        };
        assert_eq!(sleep("0.05", 60), Ok(String::new()));
        assert!(sleep("60", 1).unwrap_err().starts_with("sleep gave no answer in"));
    }

    #[test]
    fn a_command_may_print_any_amount_and_leave_a_child_behind() {
        let shell = |end: &str| {
            let chatter = r"head -c 200000 /dev/zero | tr '\0' '\377'";
            let mut command = Command::new("sh");
            command.args(["-c", &format!("{chatter}; {chatter} >&2; sleep 3 & {end}")]);
            output(command, Duration::from_secs(60)).map_err(|error| error.to_string())
        };
        assert!(shell("echo 7").unwrap().ends_with("\u{fffd}7\n"));
        let error = shell("echo why >&2; exit 1").unwrap_err();
        assert!(error.ends_with("why") && error.chars().count() < 2100);
    }
}
