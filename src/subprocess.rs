//! Asking another program a short question.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{AccessFlags, access};
use wait_timeout::ChildExt;

use crate::duration::brief;

/// Always the running binary, even after an upgrade has replaced its file.
pub const OWN_BINARY: &str = "/proc/self/exe";

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

pub fn is_on_path(name: &OsStr) -> bool {
    // As for execvp. A job submitted with `--export=NONE` may have no PATH.
    env::split_paths(&env::var_os("PATH").unwrap_or("/bin:/usr/bin".into()))
        .any(|directory| is_executable(&directory.join(name)))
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

/// What a command prints, which must fit in a pipe. The error names the command.
pub fn output(mut command: Command, timeout: Duration) -> io::Result<String> {
    let name = command.get_program().display().to_string();
    let spawned =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| match error.kind() {
        kind @ ErrorKind::NotFound => {
            io::Error::new(kind, format!("there is no {name} on the PATH"))
        }
        _ => io::Error::other(format!("cannot run {name}: {error}")),
    })?;
    // The wait is woken by CHLD, which whoever started ddpl may have left blocked.
    let _ = SigSet::from(Signal::SIGCHLD).thread_unblock();
    let Ok(Some(status)) = child.wait_timeout(timeout) else {
        let _ = child.kill().and_then(|()| child.wait());
        let why = format!("{name} gave no answer in {}", brief(timeout));
        return Err(io::Error::new(ErrorKind::TimedOut, why));
    };
    fn text(pipe: Option<impl Read>) -> String {
        pipe.and_then(|pipe| io::read_to_string(pipe).ok()).unwrap_or_default()
    }
    if status.success() {
        Ok(text(child.stdout))
    } else {
        Err(io::Error::other(format!("{name} failed ({status}): {}", text(child.stderr).trim())))
    }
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
}
