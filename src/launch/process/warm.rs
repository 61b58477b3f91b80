//! The agent's handle on the warm Python of `--warm-restart`, which `_warm.py` runs.

use std::ffi::OsString;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::json;
use wait_timeout::ChildExt;

use super::environment::SpawnContext;
use super::program::ProgramKind;
use super::{keeper, signals, sys};
use crate::channel;
use crate::job::signal::Signal;
use crate::launch::Launch;
use crate::launch::background::{BackgroundResult, BackgroundTasks};
use crate::launch::json_socket::send_with_files;

const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct WarmPython {
    process: Child,
    socket: UnixStream,
}

pub fn cold_start_warning(why: impl std::fmt::Display) -> String {
    format!("--warm-restart: workers will start cold, since {why}")
}

/// Why a job's workers cannot come from a warm Python.
fn obstacle(Launch { program, options, .. }: &Launch) -> Option<&'static str> {
    let is_plain = program.command.get(1..3).is_some_and(|words| {
        words[0] == "-u" && (words[1] == "-m" || !words[1].as_encoded_bytes().starts_with(b"-"))
    });
    match () {
        _ if options.job.max_restarts == 0 && !options.job.may_shrink() => {
            Some("nothing restarts them; pass --max-restarts")
        }
        _ if program.container.is_some() => Some("they run in a container"),
        _ if !program.options.has_python_hook => Some("--no-python-hook is given"),
        _ if program.kind != ProgramKind::Python || !is_plain => {
            Some("ddpl does not start their Python itself; give it the script, with no wrapper")
        }
        _ => None,
    }
}

impl WarmPython {
    /// It has the first worker's environment, so that its imports see what a worker's would.
    pub fn start(context: &SpawnContext, background: &BackgroundTasks) -> io::Result<Option<Self>> {
        let SpawnContext { launch, start, private, placement, .. } = context;
        let Some(first) = start.assignments.first() else { return Ok(None) };
        // Only rank 0's agent says what holds on all nodes.
        let speaks = first.rank == 0;
        if let Some(why) = obstacle(launch) {
            return if speaks { Err(io::Error::other(why)) } else { Ok(None) };
        }
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&launch.program.command[0]);
        command.args(&context.words(first)[1..]).process_group(0);
        context.export(&mut command, first, &private.socket(start.attempt(), 0));
        let fd = sys::pass_on(&mut command, &theirs);
        command
            .env(channel::env::WARM, fd.to_string())
            .env(channel::env::IMPORTS, private.imports());
        let notice = launch.options.job.notice;
        let ignored = signals::set_of(ProgramKind::Python.muted_signals(notice).1);
        sys::set_signals(&mut command, signals::set_of(Signal::stops(notice)), ignored);
        let process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;

        let (answers, host) = (socket.try_clone()?, placement.host().to_owned());
        // This wait ends with the warm Python, and nothing waits for it.
        background.spawn(move || {
            let why = BufReader::new(answers).lines().next().and_then(Result::ok);
            let why = why.unwrap_or("their warm Python has ended".into());
            BackgroundResult::Warning(format!("{} (on {host})", cold_start_warning(why)))
        })?;
        Ok(Some(Self { process, socket }))
    }

    /// Has it start `keeper`'s worker, and then that keeper. It does not wait.
    pub fn fork(
        &self,
        keeper: &Command,
        words: &[OsString],
        cpus: &[usize],
        file: &Path,
        descriptors: [RawFd; 4],
    ) -> io::Result<()> {
        let request = json!({
            "binary": format!("/proc/{}/exe", std::process::id()),
            "keeper_name": keeper::NAME.to_string_lossy(),
            "words": words,
            "environment": Vec::from_iter(keeper.get_envs()),
            "cpus": cpus,
        });
        // In a file, so that many requests fit in the socket while it is busy with an import.
        fs::write(file, request.to_string())?;
        send_with_files(&self.socket, &file, &descriptors).map(drop)
    }
}

impl Drop for WarmPython {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait_timeout(EXIT_TIMEOUT);
    }
}
