//! The agent's handle on the warm Python of `--warm-restart`, which `_warm.py` runs.

use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use ddpl_shared::channel;

use super::environment::SpawnContext;
use super::program::ProgramKind;
use super::{signals, sys};
use crate::job::signal::Signal;
use crate::launch::Launch;
use crate::launch::background::{BackgroundResult, BackgroundTasks};

const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct WarmPython {
    socket: UnixStream,
    /// Dropping the one has its thread kill it, and the other closes when that is done.
    keep_alive: Option<Sender<()>>,
    gone: Receiver<()>,
}

pub fn cold_start_warning(why: impl std::fmt::Display) -> String {
    format!("--warm-restart: workers will start cold, since {why}")
}

/// Why a job's workers cannot come from a warm Python.
fn obstacle(Launch { program, options, .. }: &Launch) -> Option<&'static str> {
    let is_plain = program.command.get(1..3).is_some_and(|words| {
        words[0] == "-u" && (words[1] == "-m" || !words[1].as_encoded_bytes().starts_with(b"-"))
    });
    if options.job.max_restarts == 0 && !options.job.may_shrink() {
        Some("nothing restarts them; pass --max-restarts")
    } else if program.container.is_some() {
        Some("they run in a container")
    } else if !program.options.has_python_hook {
        Some("--no-python-hook is given")
    } else if program.kind != ProgramKind::Python || !is_plain {
        Some("ddpl does not start their Python itself; give it the script, with no wrapper")
    } else {
        None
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
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());

        let (answers, host) = (socket.try_clone()?, placement.host().to_owned());
        let ((keep_alive, wanted), (alive, gone)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
        let background = background.clone();
        // Python may be on the shared disk. It dies with the thread that has started it.
        thread::Builder::new().spawn(move || {
            let process = command.spawn();
            drop(theirs);
            let why = match &process {
                Ok(_) => BufReader::new(answers).lines().next().and_then(Result::ok),
                Err(why) => Some(why.to_string()),
            };
            let why = why.unwrap_or("their warm Python has ended".into());
            let warning = format!("{} (on {host})", cold_start_warning(why));
            background.send(BackgroundResult::Warning(warning));
            let _ = wanted.recv();
            let _ = process.and_then(|mut process| process.kill().and_then(|()| process.wait()));
            drop(alive);
        })?;
        Ok(Some(Self { socket, keep_alive: Some(keep_alive), gone }))
    }

    /// The thread that starts the keepers asks for each on this socket.
    pub(super) fn requests(&self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }
}

impl Drop for WarmPython {
    fn drop(&mut self) {
        self.keep_alive = None;
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.gone.recv_timeout(EXIT_TIMEOUT);
    }
}
