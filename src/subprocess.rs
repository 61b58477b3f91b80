//! Asking another program a short question.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use nix::unistd::{AccessFlags, access};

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
    let deadline = Instant::now() + timeout;
    let status = loop {
        match child.try_wait() {
            Ok(Some(status)) => break status,
            Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(5)),
            _ => {
                let _ = child.kill().and_then(|()| child.wait());
                return Err(io::Error::new(
                    ErrorKind::TimedOut,
                    format!("{name} gave no answer in {}", brief(timeout)),
                ));
            }
        }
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
