//! The loop of one agent: events in, state machines, actions out.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Poll, Token};

use super::background::{BackgroundResult, BackgroundTasks};
use super::control::Rendezvous;
use super::json_socket::{Incoming, JsonSocket};
use super::leader_driver::LeaderDriver;
use super::output::Output;
use super::poll_source::PollSource;
use super::process::environment::SpawnContext;
use super::process::private_dir::PrivateDir;
use super::process::signals::{self, SignalReader};
use super::process::worker::WorkerProcesses;
use super::{Launch, RunDirLocation, orphan_requeue};
use crate::cluster::{Cpus, Placement, Topology};
use crate::error::{Context, Error, Result, exit};
use crate::job::agent::{self, Agent};
use crate::job::layout::TaskResources;
use crate::job::leader;
use crate::job::leader::Conclusion;
use crate::job::protocol::{Order, Report, WorkerReport};
use crate::job::signal::Signal;
use crate::record::{RunDir, events};
use crate::suspend_aware_clock::{SuspendAwareClock, TICK};

/// How often to look again while waiting for a writing thread.
const RECHECK_INTERVAL: Duration = Duration::from_millis(2);
/// How long a follower's output may hold back its "done", after which the leader's report prints.
const DONE_TIMEOUT: Duration = Duration::from_millis(500);
/// For the followers' last lines to get through srun before the leader's report.
const FORWARDING_TIME: Duration = Duration::from_millis(100);
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a job that has finished waits for a reader that has stalled.
const READER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long any other job waits for its output to be read, and then again for its last message.
const FINAL_OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

enum AgentRole<'a> {
    Leader(Box<LeaderDriver<'a>>),
    /// The reports that wait for the connection.
    Connecting(Vec<Report>),
    Follower(JsonSocket<TcpStream>),
    Dismissed,
}

pub struct EventLoop<'a> {
    placement: &'a Placement,
    launch: &'a Launch,
    run_dir: &'a RunDir,
    private: PrivateDir,
    clock: SuspendAwareClock,
    poll: Poll,
    signals: SignalReader,
    background: BackgroundTasks,
    output: Output,
    agent: Agent,
    workers: WorkerProcesses,
    role: AgentRole<'a>,
    /// When to report "done" even if the output is still not written.
    done_by: Option<(Instant, Report)>,
    /// A follower's own end.
    conclusion: Option<Conclusion>,
}

impl<'a> EventLoop<'a> {
    pub fn run(placement: &'a Placement, launch: &'a Launch, run_dir: &'a RunDir) -> Result<u8> {
        let attempt = "cannot set up the launcher";
        let poll = Poll::new().or_failed(attempt)?;
        let background = BackgroundTasks::new(poll.registry()).or_failed(attempt)?;
        let mut output = Output::new().or_failed(attempt)?;
        let private =
            PrivateDir::create(&launch.program).or_failed("cannot create a temporary directory")?;
        let topology = if launch.options.binds_cpus {
            Topology::observe(&placement.devices)
        } else {
            Topology::default()
        };
        let rendezvous = Rendezvous::new(placement, &launch.options.endpoints, Some(run_dir));
        let role = if placement.agent() == 0 {
            AgentRole::Leader(Box::new(LeaderDriver::open(
                placement,
                launch,
                run_dir,
                &rendezvous,
                poll.registry(),
                &mut output,
            )?))
        } else {
            let (run_dir, timeout) = (run_dir.clone(), launch.options.job.join_timeout);
            if placement.scheduler.keeps_nodes_apart() {
                output.say(&format!("waiting for {}", rendezvous.leader()));
            }
            background
                .spawn(move || BackgroundResult::Connected(rendezvous.connect(&run_dir, timeout)))
                .or_failed(attempt)?;
            AgentRole::Connecting(Vec::new())
        };
        let mut node = Self {
            placement,
            launch,
            run_dir,
            signals: SignalReader::watch(&signals::set_of(Signal::STOPS), poll.registry())
                .or_failed(attempt)?,
            private,
            clock: SuspendAwareClock::new(Instant::now()),
            poll,
            background,
            output,
            agent: Agent::new(launch.options.job.clone()),
            workers: WorkerProcesses::default(),
            role,
            done_by: None,
            conclusion: None,
        };
        node.read_signals();
        node.settle();
        node.report(Report::Join {
            agent: placement.agent(),
            task: TaskResources {
                place: Some((placement.host().into(), placement.local_task)),
                nproc: Some(launch.options.job.nproc),
                devices: placement.devices.clone(),
                cpus: Cpus::observe(),
                topology,
            },
        });
        let conclusion = node.serve().unwrap_or_else(Conclusion::failed);
        Ok(node.finish(&conclusion))
    }

    fn serve(&mut self) -> Result<Conclusion> {
        let mut events = Events::with_capacity(256);
        loop {
            self.settle();
            let of_leader = if let AgentRole::Leader(driver) = &mut self.role {
                driver.conclusion.take()
            } else {
                None
            };
            if let Some(conclusion) = of_leader.or(self.conclusion.take()) {
                return Ok(conclusion);
            }
            let timeout = self.timeout();
            match self.poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                polled => polled.or_failed("cannot poll")?,
            }
            // First, so that what a signal did to a worker is seen in its light.
            self.read_signals();
            events.iter().for_each(|event| self.dispatch(event.token()));
            if !self.is_output_paused() {
                self.workers.pump(&mut self.output);
            }
            self.output.report_trouble();
        }
    }

    fn is_output_paused(&self) -> bool {
        self.output.is_congested() && !self.agent.is_ending()
    }

    fn timeout(&mut self) -> Duration {
        let now = self.clock.now();
        let of_leader = if let AgentRole::Leader(driver) = &self.role {
            driver.machine.deadline()
        } else {
            None
        };
        let timers = [self.agent.deadline(), of_leader]
            .into_iter()
            .flatten()
            .map(|at| at.saturating_duration_since(now));
        let pipes = self
            .workers
            .has_output_waiting()
            .then(|| if self.is_output_paused() { RECHECK_INTERVAL } else { Duration::ZERO });
        timers
            .chain(pipes)
            .chain(self.done_by.as_ref().map(|_| RECHECK_INTERVAL))
            .fold(TICK, Duration::min)
    }

    fn read_signals(&mut self) {
        while let Some(signal) = self.signals.take() {
            self.tell_agent(agent::AgentInput::Signal(signal));
            // The leader may be gone by now, and this agent has nothing to save.
            if matches!(self.role, AgentRole::Connecting(_))
                && ![Signal::USR1, Signal::USR2].contains(&signal)
            {
                self.exit(exit::by_signal(signal.0), None);
            }
        }
    }

    fn tell_agent(&mut self, input: agent::AgentInput) {
        self.agent.handle(self.clock.now(), input);
    }

    fn dispatch(&mut self, token: Token) {
        let (source, index) = PollSource::of(token);
        match (source, &mut self.role) {
            (PollSource::Threads, _) => {
                while let Some(outcome) = self.background.take() {
                    self.collect(outcome);
                }
            }
            (
                PollSource::Keeper | PollSource::Stdout | PollSource::Stderr | PollSource::Channel,
                _,
            ) => {
                for event in self.workers.poll(token, self.poll.registry(), &mut self.output) {
                    self.tell_agent(agent::AgentInput::Worker(index, event));
                }
            }
            (PollSource::ControlListener, AgentRole::Leader(driver)) => {
                driver.server.accept(self.poll.registry())
            }
            (PollSource::Peer, AgentRole::Leader(driver)) => {
                while let Some(input) = driver.server.receive(index) {
                    driver.machine.handle(self.clock.now(), input);
                }
            }
            (PollSource::Parent, AgentRole::Follower(link)) => {
                while let Some(incoming) = link.receive() {
                    let is_last = !matches!(incoming, Incoming::Message(ref order) if !matches!(order, Order::Exit));
                    let input = if let Incoming::Message(order) = incoming {
                        agent::AgentInput::Order(order)
                    } else {
                        agent::AgentInput::LeaderLost
                    };
                    self.agent.handle(self.clock.now(), input);
                    if is_last {
                        return self.role = AgentRole::Dismissed;
                    }
                }
            }
            _ => {}
        }
    }

    fn collect(&mut self, outcome: BackgroundResult) {
        match (outcome, &mut self.role) {
            (BackgroundResult::ForLeader(input), AgentRole::Leader(driver)) => {
                driver.machine.handle(self.clock.now(), input)
            }
            (BackgroundResult::Connected(stream), AgentRole::Connecting(waiting)) => {
                let link = stream.and_then(|stream| {
                    let ready =
                        stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true));
                    let (stream, token) =
                        (TcpStream::from_std(stream), PollSource::Parent.token(0));
                    ready
                        .and_then(|()| JsonSocket::new(stream, self.poll.registry(), token))
                        .or_failed("lost the leader")
                });
                match link {
                    Ok(mut link) => {
                        // The leader listens to nothing before the introduction.
                        waiting.sort_by_key(|report| !matches!(report, Report::Join { .. }));
                        waiting.iter().for_each(|report| link.send(report));
                        self.role = AgentRole::Follower(link);
                        self.tell_agent(agent::AgentInput::LeaderFound);
                    }
                    Err(error) => self.exit(error.code, Some(error)),
                }
            }
            _ => {}
        }
    }

    /// Runs the timers, then passes actions round until no machine has any left.
    fn settle(&mut self) {
        let now = self.clock.now();
        self.agent.advance(now);
        if let AgentRole::Leader(driver) = &mut self.role {
            if self.clock.take_gap() {
                driver.machine.handle(now, leader::LeaderInput::Woke);
            }
            driver.machine.advance(now);
        }
        if let Some((_, done)) = self.done_by.take_if(|(by, _)| now >= *by || self.output.is_idle())
        {
            self.report(done);
        }
        loop {
            if let Some(action) = self.agent.actions.pop_front() {
                self.perform(action);
                continue;
            }
            let AgentRole::Leader(driver) = &mut self.role else { return };
            if let Some(order) = driver.orders.pop_front() {
                self.tell_agent(agent::AgentInput::Order(order));
            } else if let Some(action) =
                (!driver.machine.actions.is_empty()).then(|| driver.machine.actions.remove(0))
            {
                driver.perform(self.clock.now(), action, &mut self.output, &self.background);
            } else {
                return;
            }
        }
    }

    fn report(&mut self, report: Report) {
        match &mut self.role {
            AgentRole::Leader(driver) => {
                driver.machine.handle(self.clock.now(), leader::LeaderInput::Report(0, report))
            }
            AgentRole::Connecting(waiting) => waiting.push(report),
            AgentRole::Follower(link) => link.send(&report),
            AgentRole::Dismissed => {}
        }
    }

    fn perform(&mut self, action: agent::AgentAction) {
        match action {
            agent::AgentAction::Report(done @ Report::Workers(_, WorkerReport::Done))
                if matches!(self.role, AgentRole::Follower(_)) =>
            {
                self.done_by = Some((self.clock.now() + DONE_TIMEOUT, done))
            }
            agent::AgentAction::Report(report) => self.report(report),
            agent::AgentAction::Spawn(start) => {
                let Self { placement, launch, run_dir, private, .. } = &*self;
                let context = SpawnContext { launch, placement, run_dir, private, start: &start };
                match WorkerProcesses::spawn(&context, self.poll.registry()) {
                    Ok(workers) => self.workers = workers,
                    Err(why) => {
                        self.tell_agent(agent::AgentInput::NotSpawned(format!("its keeper: {why}")))
                    }
                }
            }
            agent::AgentAction::Worker(index, command) => self.workers.perform(index, command),
            agent::AgentAction::Warn(text) => self.output.warn(&text),
            agent::AgentAction::Exit(code, error) => self.exit(code, error),
        }
    }

    fn exit(&mut self, code: u8, error: Option<Error>) {
        let error = error.map(|error| error.note(format_args!("(on {})", self.placement.host())));
        self.conclusion.get_or_insert(Conclusion {
            outcome: events::RunOutcome::Finished,
            code,
            remark: None,
            error,
        });
    }

    /// For a directory that the same command would not find again.
    fn point_to_files(&mut self, conclusion: &Conclusion) {
        let is_at_risk = match self.launch.location {
            RunDirLocation::Stable(_) => false,
            RunDirLocation::OfJob(_) => {
                ![events::RunOutcome::Finished, events::RunOutcome::Requeued]
                    .contains(&conclusion.outcome)
            }
            RunDirLocation::Temporary => true,
        };
        if is_at_risk && self.placement.agent() == 0 && self.run_dir.has_files_from_workers() {
            self.output.say(&format!(
                "the workers left files; to go on with them, pass --run-dir {}",
                self.run_dir
            ));
        } else if self.launch.location == RunDirLocation::Temporary
            && self.launch.routing.leaves_output_only_in_the_run_dir()
        {
            self.output
                .say(&format!("the redirected output is in {}", self.run_dir.logs(1).display()));
        }
    }

    /// Prints the last word, and only then lets the followers go: under `srun -K` the first task
    /// to exit ends the others.
    fn finish(mut self, conclusion: &Conclusion) -> u8 {
        let (start, is_finished) = (Instant::now(), conclusion.code == exit::FINISHED);
        // Once the job is requeued Slurm sends TERM, which is no reason to drop its last lines.
        let cuts_short = |signal| signal == Signal::INT || (is_finished && signal == Signal::TERM);
        let is_interrupted = || {
            self.signals.take().is_some_and(cuts_short)
                || (!is_finished && start.elapsed() > FINAL_OUTPUT_TIMEOUT)
        };
        self.output.clear_bars();
        self.output.flush(READER_TIMEOUT, is_interrupted);
        if conclusion.error.is_some()
            && matches!(&self.role, AgentRole::Leader(driver) if !driver.server.has_no_peers())
        {
            std::thread::sleep(FORWARDING_TIME);
        }
        self.point_to_files(conclusion);
        conclusion.remark.iter().for_each(|remark| self.output.say(remark));
        conclusion.error.iter().for_each(|error| self.output.error(error));
        let is_unexplained =
            !is_finished && conclusion.error.is_none() && self.placement.agent() > 0;
        if is_unexplained && self.placement.scheduler.keeps_nodes_apart() {
            self.output.say("the job has ended unfinished; the output of node 0 says why");
        }
        let start = Instant::now();
        self.output.flush(FINAL_OUTPUT_TIMEOUT, || start.elapsed() > FINAL_OUTPUT_TIMEOUT);
        match &mut self.role {
            AgentRole::Leader(driver) => driver.server.dismiss(&mut self.poll, DISCONNECT_TIMEOUT),
            AgentRole::Follower(_) if conclusion.error.is_some() => {
                orphan_requeue::requeue_if_orphaned(self.placement, &self.launch.options, || {
                    self.signals.take().is_some()
                })
            }
            _ => {}
        }
        conclusion.code
    }
}
