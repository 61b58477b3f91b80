//! A process that runs Slurm's commands for an agent, so that they start while the shared disk
//! does not answer.
//!
//! A child of the agent inherits its open files, and NFS makes `execve` wait until their data is
//! written. A search of `PATH` or `LD_LIBRARY_PATH` may wait for the same server. This process has
//! no file open, and has found the commands when the job began.

use std::collections::HashMap;
use std::env;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use ddpl_shared::system::subprocess::{self, OWN_BINARY};
use ddpl_shared::text::duration::brief;
use serde::{Deserialize, Serialize};

use super::command::{self, SlurmError, TIMEOUT};

pub const SUBCOMMAND: &str = "internal-call-slurm";
const PROGRAMS: [&str; 5] = ["squeue", "scontrol", "scancel", "sinfo", "sacct"];
/// Modules and environments point these at the shared disk. Few installations of Slurm need them.
const LOADER_VARIABLES: [&str; 2] = ["LD_LIBRARY_PATH", "LD_PRELOAD"];

static CALLER: Mutex<Option<Caller>> = Mutex::new(None);

struct Caller {
    socket: BufReader<UnixStream>,
    calls: u64,
}

#[derive(Serialize, Deserialize)]
struct Call {
    /// Tells its answer from that to an earlier call, which was given up.
    number: u64,
    program: String,
    arguments: Vec<String>,
}

type Answer = (u64, Result<String, SlurmError>);

/// Call it before any file is opened. The process ends when this one does.
pub fn start() -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(TIMEOUT + TIMEOUT / 4))?;
    Command::new(OWN_BINARY)
        .arg0("slurm-caller")
        .arg(SUBCOMMAND)
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .stderr(Stdio::null())
        .spawn()?;
    let caller = Caller { socket: BufReader::new(ours), calls: 0 };
    *CALLER.lock().unwrap_or_else(PoisonError::into_inner) = Some(caller);
    Ok(())
}

/// Runs the command itself if there is no such process, as on a login node, or if it was killed.
pub(super) fn run(program: &str, arguments: &[&str]) -> Result<String, SlurmError> {
    let mut caller = CALLER.lock().unwrap_or_else(PoisonError::into_inner);
    match caller.as_mut().map(|caller| caller.call(program, arguments)) {
        Some(Ok(answer)) => return answer,
        Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
            return Err(SlurmError::Failed(format!(
                "{program} has not started in {}: it is on a disk that does not answer",
                brief(TIMEOUT)
            )));
        }
        _ => *caller = None,
    }
    // Other threads need not wait for this command.
    drop(caller);
    command::output(command::prepare(program.as_ref(), arguments))
}

impl Caller {
    fn call(
        &mut self,
        program: &str,
        arguments: &[&str],
    ) -> io::Result<Result<String, SlurmError>> {
        self.calls += 1;
        let arguments = arguments.iter().map(|&word| word.into()).collect();
        let call = Call { number: self.calls, program: program.into(), arguments };
        self.socket.get_mut().write_all(format!("{}\n", serde_json::json!(call)).as_bytes())?;
        loop {
            let mut line = String::new();
            self.socket.read_line(&mut line)?;
            let (number, answer): Answer = serde_json::from_str(&line)?;
            if number == self.calls {
                return Ok(answer);
            }
        }
    }
}

/// The other end, on the standard streams.
pub fn serve() -> io::Result<()> {
    let _ = nix::sys::prctl::set_name(c"slurm-caller");
    let locate = |name: &'static str| Some((name, subprocess::find_on_path(name.as_ref())?));
    let paths: HashMap<_, PathBuf> = PROGRAMS.into_iter().filter_map(locate).collect();
    let mut may_need_variables = LOADER_VARIABLES.iter().any(|name| env::var_os(name).is_some());
    for line in io::stdin().lines() {
        let Call { number, program, arguments } = serde_json::from_str(&line?)?;
        let path = paths.get(&*program).map_or(Path::new(&program), PathBuf::as_path);
        let mut bare = command::prepare(path, &arguments);
        for name in LOADER_VARIABLES {
            bare.env_remove(name);
        }
        let mut answer = command::output(bare);
        may_need_variables &= answer.is_err();
        if may_need_variables
            && !answer.as_ref().is_err_and(|error| command::seems_down(error.text()))
        {
            answer = command::output(command::prepare(path, &arguments));
        }
        let answer: Answer = (number, answer);
        writeln!(io::stdout(), "{}", serde_json::json!(answer))?;
    }
    Ok(())
}
