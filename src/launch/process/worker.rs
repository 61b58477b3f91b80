//! The agent's handles on its workers: for each a keeper, two pipes and a channel.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use ddpl_shared::channel::{self, MAX_VALUE_DEPTH, Reply, Request};
use ddpl_shared::system::procfs::Stat;
use mio::net::{UnixListener, UnixStream};
use mio::{Interest, Registry, Token};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::environment::SpawnContext;
use super::keeper::{self, KeeperReport};
use super::program::ProgramKind;
use super::starter::{self, KeeperStart};
use super::symptom::Evidence;
use super::warm::WarmPython;
use super::{sys, tree};
use crate::job::agent::{WorkerCommand, WorkerEvent, WorkerExit};
use crate::job::failure::WorkerStatus;
use crate::job::signal::Signal;
use crate::launch::json_socket::{Incoming, JsonSocket, send_with_files};
use crate::launch::output::routing::WorkerLabels;
use crate::launch::output::{Output, Pipe, StdStream};
use crate::launch::poll_source::PollSource;

const ORPHAN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct WorkerProcesses(Vec<WorkerProcess>);

struct WorkerProcess {
    /// It is unknown until the keeper speaks.
    keeper_pid: Option<i32>,
    /// It is there until the worker's whole tree is gone.
    keeper: Option<JsonSocket<UnixStream>>,
    has_exited: bool,
    /// Its keeper has nothing left to keep, but cannot exit yet.
    is_keeper_held: bool,

    has_sent_invalid_log: bool,
    evidence: Evidence,
    stdout: Pipe,
    stderr: Pipe,
    channel_listener: Option<UnixListener>,
    channel: Option<JsonSocket<UnixStream>>,
    /// The listener and the connection share it.
    channel_token: Token,
}

impl WorkerProcesses {
    pub fn spawn(
        context: &SpawnContext,
        warm: Option<&WarmPython>,
        registry: &Registry,
    ) -> io::Result<Self> {
        // Inherits a worker's tree if its keeper is killed.
        nix::sys::prctl::set_child_subreaper(true)?;
        let prepare = |index| WorkerProcess::prepare(context, index, registry);
        let (workers, keepers) =
            (0..context.start.assignments.len()).map(prepare).collect::<io::Result<_>>()?;
        starter::start_all(context, keepers, warm)?;
        Ok(Self(workers))
    }

    pub fn perform(&mut self, index: usize, command: WorkerCommand) {
        let Some(WorkerProcess {
            keeper: Some(keeper), keeper_pid, channel, channel_listener, ..
        }) = self.0.get_mut(index)
        else {
            return;
        };
        match command {
            WorkerCommand::Kill => {
                let _ = keeper.stream().shutdown(Shutdown::Write);
                // It may have been stopped along with its worker.
                if let Some(pid) = *keeper_pid {
                    sys::send(pid, Signal::CONT.0);
                }
            }
            WorkerCommand::Reply(reply) => {
                if let Some(channel) = channel {
                    channel.send(&reply);
                }
            }
            WorkerCommand::CloseChannel => (*channel, *channel_listener) = (None, None),
            command => keeper.send(&command),
        }
    }

    pub fn reply_with_files(&mut self, index: usize, reply: &Reply, files: &[Arc<File>]) {
        let Some(channel) = self.0.get_mut(index).and_then(|worker| worker.channel.as_mut()) else {
            return;
        };
        let files = Vec::from_iter(files.iter().map(AsRawFd::as_raw_fd));
        match send_with_files(channel.stream(), reply, &files) {
            Ok(rest) => channel.send_bytes(&rest),
            // Without them it saves directly.
            Err(_) => channel.send(reply),
        }
    }

    /// Returns nothing for one that has not started, or is gone.
    pub fn keepers(&self) -> impl Iterator<Item = Option<i32>> {
        self.0.iter().map(|worker| worker.keeper_pid.filter(|_| worker.keeper.is_some()))
    }

    /// Returns whether this worker's keeper has yet to be started.
    pub fn is_pending(&self, index: usize) -> bool {
        self.0
            .get(index)
            .is_some_and(|worker| worker.keeper.is_some() && worker.keeper_pid.is_none())
    }

    /// What happened to a worker, now that the poll says that something did.
    pub fn poll(
        &mut self,
        token: Token,
        registry: &Registry,
        output: &mut Output,
    ) -> Vec<WorkerEvent> {
        let (source, index) = PollSource::of(token);
        let mut events = Vec::new();
        // An event may be left over from the workers before a restart.
        let Some(worker) = self.0.get_mut(index) else { return events };
        match source {
            PollSource::Stdout => worker.stdout.is_ready = true,
            PollSource::Stderr => worker.stderr.is_ready = true,
            PollSource::Keeper => events = worker.read_keeper(registry, output),
            _ => events = worker.read_channel(registry, output),
        }
        if matches!(events.last(), Some(WorkerEvent::Gone)) {
            let pid = worker.keeper_pid;
            let reap = move || pid.map(|pid| waitpid(Pid::from_raw(pid), None));
            if worker.is_keeper_held {
                let _ = std::thread::Builder::new().spawn(reap);
            // Any other has closed its socket by exiting, so this does not wait.
            } else if !matches!(reap(), Some(Ok(WaitStatus::Exited(_, 0)))) {
                self.kill_orphans();
            }
            self.0[index].stdout.finish(output);
            self.0[index].stderr.finish(output);
        }
        events
    }

    /// Children in the agent's own session are not workers': a shell may have left them to it.
    fn kill_orphans(&self) {
        let session = nix::unistd::getsid(None).map_or(0, Pid::as_raw);
        let keepers = self.0.iter().filter(|worker| worker.keeper.is_some());
        let keepers = Vec::from_iter(keepers.filter_map(|worker| worker.keeper_pid));
        let is_orphan = |child: &Stat| child.session != session && !keepers.contains(&child.pid);
        tree::kill_children(is_orphan, ORPHAN_TIMEOUT, drop);
    }

    /// Passes on a fair share of each pipe's output.
    pub fn pump(&mut self, output: &mut Output) {
        for worker in &mut self.0 {
            worker.stdout.pump(output);
            worker.stderr.pump(output);
        }
    }

    /// When to pump again, although nothing has come.
    pub fn prompt_due(&self) -> Option<Instant> {
        let pipes = self.0.iter().flat_map(|worker| [&worker.stdout, &worker.stderr]);
        pipes.filter_map(Pipe::prompt_due).min()
    }

    pub fn has_output_waiting(&self) -> bool {
        self.0.iter().any(|worker| worker.stdout.is_ready || worker.stderr.is_ready)
    }
}

impl WorkerProcess {
    fn prepare(
        context: &SpawnContext,
        index: usize,
        registry: &Registry,
    ) -> io::Result<(Self, KeeperStart)> {
        let SpawnContext { launch, placement, run_dir, start, private, .. } = context;
        let (program, assignment) = (&launch.program, &start.assignments[index]);
        let socket = &private.socket(start.attempt(), index);
        let (mut listener, channel_token) =
            (UnixListener::bind(socket)?, PollSource::Channel.token(index));
        registry.register(&mut listener, channel_token, Interest::READABLE)?;

        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = Command::new(ddpl_shared::system::subprocess::OWN_BINARY);
        sys::detach(&mut command);
        sys::bind(&mut command, &assignment.cpus);
        let (fd, words) = (sys::pass_on(&mut command, &theirs), context.words(assignment));
        let kind = program.kind.to_possible_value().ok_or(io::ErrorKind::InvalidInput)?;
        command
            .arg0(&*keeper::NAME.to_string_lossy())
            .args(["internal-keep", &fd.to_string(), kind.get_name(), "--"])
            .args(&words);
        context.export(&mut command, assignment, socket);
        if index == 0 && program.options.restarts_warm {
            command.env(channel::env::IMPORTS, private.imports());
        }
        // Any rank may stop in a debugger, but data that is piped in must not be split.
        let is_interactive = io::stdin().is_terminal();
        let stdin = if assignment.rank == 0 || is_interactive {
            io::stdin().as_fd().try_clone_to_owned()?
        } else {
            File::open("/dev/null")?.into()
        };
        let ((stdout, their_stdout), (stderr, their_stderr)) = (io::pipe()?, io::pipe()?);
        let keeper = KeeperStart {
            command,
            words,
            cpus: assignment.cpus.clone(),
            request_file: socket.with_extension("start"),
            stdin,
            stdout: their_stdout,
            stderr: their_stderr,
            socket: theirs,
        };

        let labels = WorkerLabels {
            assignment,
            own_log: &run_dir.rank_log(start.run, assignment.rank),
            run_dir: run_dir.path(),
            run_id: &context.run_id(),
            role: program.options.role(),
            host: placement.host(),
            attempt: start.attempt(),
        };
        let pipe = |receiver, stream, source: PollSource| {
            let route = launch.routing.route(stream, &labels, is_interactive);
            Pipe::new(receiver, route, registry, source.token(index))
        };
        let ours = UnixStream::from_std(ours);
        let is_trainer = program.kind == ProgramKind::Trainer;
        let worker = Self {
            keeper_pid: None,
            keeper: Some(JsonSocket::new(ours, registry, PollSource::Keeper.token(index))?),
            has_exited: false,
            is_keeper_held: false,

            has_sent_invalid_log: false,
            evidence: Evidence::new(socket, is_trainer, assignment.gpu.is_some()),
            stdout: pipe(OwnedFd::from(stdout).into(), StdStream::Stdout, PollSource::Stdout)?,
            stderr: pipe(OwnedFd::from(stderr).into(), StdStream::Stderr, PollSource::Stderr)?,
            channel_listener: Some(listener),
            channel: None,
            channel_token,
        };
        Ok((worker, keeper))
    }

    fn read_keeper(&mut self, registry: &Registry, output: &mut Output) -> Vec<WorkerEvent> {
        let mut events = Vec::new();
        while let Some(incoming) = self.keeper.as_mut().and_then(JsonSocket::receive) {
            let exit = match incoming {
                Incoming::Message(KeeperReport::Observed(observation)) => {
                    events.push(WorkerEvent::Observed(observation));
                    continue;
                }
                Incoming::Message(KeeperReport::Started(pid)) => {
                    self.keeper_pid = Some(pid);
                    continue;
                }
                Incoming::Message(KeeperReport::Exited(exit)) => exit,
                Incoming::Message(KeeperReport::Done) | Incoming::Invalid(_) | Incoming::Closed => {
                    self.is_keeper_held = matches!(incoming, Incoming::Message(_));
                    self.keeper = None;
                    WorkerStatus::Unknown.into()
                }
            };
            if !std::mem::replace(&mut self.has_exited, true) {
                // Its last words come before its exit.
                events.extend(self.read_channel(registry, output));
                self.stderr.drain(output);
                let exit = WorkerExit { last_stderr: self.stderr.last_lines(), ..exit };
                let symptom = self.evidence.symptom(&exit);
                events.push(WorkerEvent::Exited(WorkerExit { symptom, ..exit }));
            }
            if self.keeper.is_none() {
                events.push(WorkerEvent::Gone);
            }
        }
        events
    }

    /// One connection at a time; a second waits until the first has closed.
    fn read_channel(&mut self, registry: &Registry, output: &mut Output) -> Vec<WorkerEvent> {
        let mut events = Vec::new();
        loop {
            let Some(channel) = &mut self.channel else {
                let accepted = self.channel_listener.as_ref().map(UnixListener::accept);
                let Some(Ok((stream, _))) = accepted else { return events };
                let channel = JsonSocket::new(stream, registry, self.channel_token).ok();
                self.channel = channel.map(|socket| socket.with_max_line(channel::MAX_LINE_BYTES));
                continue;
            };
            match channel.receive() {
                None => return events,
                Some(Incoming::Message(mut request)) => {
                    match &mut request {
                        Request::Fail { message, node_fault, .. } => {
                            self.evidence.explanation = Some((message.clone(), *node_fault))
                        }
                        Request::Log { values, .. } => {
                            values.retain(|_, value| !channel::is_too_deep(value, MAX_VALUE_DEPTH))
                        }
                        _ => {}
                    }
                    events.push(WorkerEvent::Request(request));
                }
                Some(Incoming::Invalid(why)) if channel::looks_like_log(&channel.invalid_line) => {
                    if !std::mem::replace(&mut self.has_sent_invalid_log, true) {
                        output.warn(&format!("leaving out a worker's invalid `log`: {why}"));
                    }
                }
                Some(Incoming::Invalid(why)) => {
                    events.push(WorkerEvent::Unreadable(why));
                    self.channel = None;
                }
                Some(Incoming::Closed) => self.channel = None,
            }
        }
    }
}
