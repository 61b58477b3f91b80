//! The agent's handles on its workers: for each a keeper, two pipes and a channel.

use std::io;
use std::net::Shutdown;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use clap::ValueEnum;
use mio::net::{UnixListener, UnixStream};
use mio::{Interest, Registry};

use super::environment::SpawnContext;
use super::keeper::{self, KeeperReport, KeeperRequest};
use super::{sys, tree};
use crate::channel;
use crate::job::agent::{WorkerCommand, WorkerEvent, WorkerExit};
use crate::job::failure::WorkerStatus;
use crate::job::layout::RankAssignment;
use crate::job::signal::Signal;
use crate::launch::json_socket::{Incoming, JsonSocket};
use crate::launch::output::routing::{PrefixFields, Routing};
use crate::launch::output::{Output, Pipe, StdStream};
use crate::launch::poll_source::{PollSource, WorkerFd};

const ORPHAN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct WorkerProcesses {
    workers: Vec<WorkerProcess>,
}

struct WorkerProcess {
    process: Child,
    /// Until the worker's whole tree is gone.
    keeper: Option<JsonSocket<UnixStream>>,
    has_exited: bool,
    stdout: Pipe,
    stderr: Pipe,
    channel_listener: Option<UnixListener>,
    channel: Option<JsonSocket<UnixStream>>,
}

impl WorkerProcesses {
    pub fn spawn(
        setting: &SpawnContext,
        routing: &Routing,
        registry: &Registry,
    ) -> io::Result<Self> {
        // Inherits a worker's tree if its keeper is killed.
        nix::sys::prctl::set_child_subreaper(true)?;
        let assignments = setting.start.assignments.iter().enumerate();
        let workers = assignments.map(|(index, assignment)| {
            WorkerProcess::spawn(setting, routing, assignment, index, registry)
        });
        Ok(Self { workers: workers.collect::<io::Result<_>>()? })
    }

    pub fn perform(&mut self, index: usize, command: WorkerCommand) {
        let Some(WorkerProcess {
            keeper: Some(keeper), process, channel, channel_listener, ..
        }) = self.workers.get_mut(index)
        else {
            return;
        };
        match command {
            WorkerCommand::Probe => keeper.send(&KeeperRequest::Probe),
            WorkerCommand::Inspect => keeper.send(&KeeperRequest::Inspect),
            WorkerCommand::Signal(signal) => keeper.send(&KeeperRequest::Signal(signal)),
            WorkerCommand::SignalGroup(signal) => keeper.send(&KeeperRequest::SignalGroup(signal)),
            WorkerCommand::Kill => {
                let _ = keeper.stream().shutdown(Shutdown::Write);
                // It may have been stopped along with its worker.
                sys::send(process.id() as i32, Signal::CONT.0);
            }
            WorkerCommand::Reply(reply) => {
                channel.iter_mut().for_each(|channel| channel.send(&reply))
            }
            WorkerCommand::CloseChannel => (*channel, *channel_listener) = (None, None),
        }
    }

    /// What happened to a worker, now that the poll says that something did.
    pub fn poll(
        &mut self,
        index: usize,
        part: WorkerFd,
        registry: &Registry,
        output: &mut Output,
    ) -> Vec<WorkerEvent> {
        let mut events = Vec::new();
        // An event may be left over from the workers before a restart.
        let Some(worker) = self.workers.get_mut(index) else { return events };
        match part {
            WorkerFd::Stdout => worker.stdout.mark_ready(),
            WorkerFd::Stderr => worker.stderr.mark_ready(),
            WorkerFd::ChannelListener | WorkerFd::Channel => {
                worker.read_channel(index, registry, &mut events)
            }
            WorkerFd::Keeper => self.read_keeper(index, registry, output, &mut events),
        }
        events
    }

    fn read_keeper(
        &mut self,
        index: usize,
        registry: &Registry,
        output: &mut Output,
        events: &mut Vec<WorkerEvent>,
    ) {
        let worker = &mut self.workers[index];
        while let Some(incoming) = worker.keeper.as_mut().and_then(JsonSocket::receive) {
            let exit = match incoming {
                Incoming::Message(KeeperReport::Observed(observation)) => {
                    events.push(WorkerEvent::Observed(observation));
                    continue;
                }
                Incoming::Message(KeeperReport::Exited(exit)) => exit,
                Incoming::Invalid(_) | Incoming::Closed => {
                    worker.keeper = None;
                    WorkerStatus::Unknown.into()
                }
            };
            if !std::mem::replace(&mut worker.has_exited, true) {
                // Its last words come before its exit.
                worker.read_channel(index, registry, events);
                worker.stderr.drain(output);
                events.push(WorkerEvent::Exited(WorkerExit {
                    last_stderr: worker.stderr.last_lines(),
                    ..exit
                }));
            }
            if worker.keeper.is_none() {
                // The keeper has closed its socket by exiting, so this does not wait.
                if !worker.process.wait().is_ok_and(|status| status.success()) {
                    self.kill_orphans();
                }
                let worker = &mut self.workers[index];
                worker.stdout.finish(output);
                worker.stderr.finish(output);
                return events.push(WorkerEvent::Gone);
            }
        }
    }

    /// Children in the agent's own session are not workers': a shell may have left them to it.
    fn kill_orphans(&self) {
        let session = nix::unistd::getsid(None).map_or(0, nix::unistd::Pid::as_raw);
        let is_keeper = |pid: i32| {
            self.workers
                .iter()
                .any(|worker| worker.keeper.is_some() && worker.process.id() == pid as u32)
        };
        tree::kill_children(
            |child| child.session != session && !is_keeper(child.pid),
            ORPHAN_TIMEOUT,
            drop,
        );
    }

    /// Passes on a fair share of each pipe's output.
    pub fn pump(&mut self, output: &mut Output) {
        for worker in &mut self.workers {
            worker.stdout.pump(output);
            worker.stderr.pump(output);
        }
    }

    pub fn has_output_waiting(&self) -> bool {
        self.workers.iter().any(|worker| worker.stdout.is_ready() || worker.stderr.is_ready())
    }
}

impl WorkerProcess {
    fn spawn(
        setting: &SpawnContext,
        routing: &Routing,
        assignment: &RankAssignment,
        index: usize,
        registry: &Registry,
    ) -> io::Result<Self> {
        let socket = &setting.private.socket(setting.start.attempt(), index);
        let source = |part| PollSource::Worker(index, part);
        let mut channel_listener = UnixListener::bind(socket)?;
        registry.register(
            &mut channel_listener,
            source(WorkerFd::ChannelListener).into(),
            Interest::READABLE,
        )?;

        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = Command::new(crate::subprocess::OWN_BINARY);
        let fd = sys::detach(&mut command, &theirs);
        sys::bind(&mut command, &assignment.cpus);
        let mut words = setting.program.command.clone();
        if let Some(at) = setting.program.options.local_rank_at {
            words.insert(at, format!("--local-rank={}", setting.local_rank(assignment)).into());
        }
        let kind = setting.program.kind.to_possible_value().ok_or(io::ErrorKind::InvalidInput)?;
        command
            .arg0(&*keeper::NAME.to_string_lossy())
            .args(["internal-keep", &fd.to_string(), kind.get_name(), "--"])
            .args(words);
        setting.export(&mut command, assignment, socket);
        let stdin = if assignment.rank == 0 { Stdio::inherit() } else { Stdio::null() };
        let mut process =
            command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;

        let (stdout, stderr) =
            process.stdout.take().zip(process.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let log = setting.run_dir.rank_log(setting.start.run, assignment.rank);
        let (run_id, role) = (&setting.run_id(), setting.program.options.role());
        let route = |stream| {
            routing.route(
                assignment,
                stream,
                &PrefixFields {
                    run_id,
                    role,
                    host: setting.placement.host(),
                    attempt: setting.start.attempt(),
                },
                &log,
            )
        };
        Ok(Self {
            process,
            keeper: Some(JsonSocket::new(
                UnixStream::from_std(ours),
                registry,
                source(WorkerFd::Keeper),
                keeper::MAX_LINE_BYTES,
            )?),
            has_exited: false,
            stdout: Pipe::new(
                stdout.into(),
                StdStream::Stdout,
                route(StdStream::Stdout),
                registry,
                source(WorkerFd::Stdout),
            )?,
            stderr: Pipe::new(
                stderr.into(),
                StdStream::Stderr,
                route(StdStream::Stderr),
                registry,
                source(WorkerFd::Stderr),
            )?,
            channel_listener: Some(channel_listener),
            channel: None,
        })
    }

    /// One connection at a time; a second waits until the first has closed.
    fn read_channel(&mut self, index: usize, registry: &Registry, events: &mut Vec<WorkerEvent>) {
        loop {
            if self.channel.is_none() {
                let Some((stream, _)) =
                    self.channel_listener.as_ref().and_then(|server| server.accept().ok())
                else {
                    return;
                };
                self.channel = JsonSocket::new(
                    stream,
                    registry,
                    PollSource::Worker(index, WorkerFd::Channel),
                    channel::MAX_LINE_BYTES,
                )
                .ok();
            }
            let Some(channel) = &mut self.channel else { continue };
            channel.flush();
            match channel.receive() {
                None => return,
                Some(Incoming::Message(request)) => events.push(WorkerEvent::Request(request)),
                Some(Incoming::Invalid(why)) => {
                    events.push(WorkerEvent::Unreadable(why));
                    self.channel = None;
                }
                Some(Incoming::Closed) => self.channel = None,
            }
        }
    }
}
