//! The loop of one agent: events in, state machines, actions out.

use std::io::{self, ErrorKind};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use ddpl_shared::channel::store::StoreReply;
use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::events::RunOutcome::{Finished, Requeued};
use ddpl_shared::system::suspend_aware_clock::{SuspendAwareClock, TICK};
use mio::net::TcpStream;
use mio::{Events, Poll, Token};

use super::background::{self, BackgroundResult, BackgroundTasks};
use super::compile_cache::CompileCache;
use super::control::server::ControlServer;
use super::control::{KEY_HELP, Rendezvous};
use super::json_socket::{Incoming, JsonSocket};
use super::leader_driver::LeaderDriver;
use super::local_workers::LocalWorkers;
use super::output::Output;
use super::poll_source::PollSource;
use super::process::private_dir::PrivateDir;
use super::process::signals::{self, SignalReader};
use super::run_dir_lock::RunDirLock;
use super::stage::StagedData;
use super::store::StoreClients;
use super::trace_file::{self, TraceFiles};
use super::{AgentContext, RunDirLocation, node_check, orphan, takeover};
use crate::cluster::{Cpus, Topology};
use crate::job::Machine;
use crate::job::agent::{Agent, AgentAction, AgentInput, WorkerExit};
use crate::job::layout::TaskResources;
use crate::job::leader::{Conclusion, Leader, LeaderInput};
use crate::job::protocol::{Order, Report, StartOrder, WorkerReport};
use crate::job::signal::Signal;
use crate::job::trace::Traced;
use crate::performance::sample::Sample;
use crate::record::findings;

/// How often to look again while waiting for a writing thread.
const RECHECK_INTERVAL: Duration = Duration::from_millis(2);
/// How long a follower's output may hold back its "done", after which the leader's report prints.
const DONE_TIMEOUT: Duration = Duration::from_millis(500);
/// The followers' last lines need this long to get through srun before the leader's report.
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

impl AgentRole<'_> {
    fn leader(&mut self) -> Option<&mut Traced<Leader>> {
        if let Self::Leader(driver) = self { Some(&mut driver.machine) } else { None }
    }
}

/// Whether to give up a wait at the end. Slurm's TERM is followed by a KILL, and it may end before that.
fn is_interrupted(signals: &SignalReader, context: AgentContext) -> bool {
    let is_final = |signal| {
        signal == Signal::INT || (signal == Signal::TERM && context.placement.job.is_none())
    };
    signals.take().is_some_and(is_final)
}

pub(super) struct EventLoop<'a> {
    context: AgentContext<'a>,
    clock: SuspendAwareClock,
    poll: Poll,
    signals: SignalReader,
    results: Receiver<BackgroundResult>,
    output: Output,
    agent: Traced<Agent>,
    traces: TraceFiles,
    workers: LocalWorkers<'a>,
    store_clients: StoreClients,
    role: AgentRole<'a>,
    /// A "done", and when to report it even if the output is still not written.
    done: Option<(Report, Instant)>,
    conclusion: Option<Conclusion>,
}

impl<'a> EventLoop<'a> {
    pub fn run(context: AgentContext<'a>) -> Result<u8> {
        let AgentContext { placement, launch, run_dir } = context;
        let (options, attempt) = (&launch.options, "cannot set up the launcher");
        let poll = Poll::new().or_failed(attempt)?;
        let (background, results) = BackgroundTasks::new(poll.registry()).or_failed(attempt)?;
        let mut output = Output::new().or_failed(attempt)?;
        let private = PrivateDir::create(launch, placement.host(), run_dir)
            .or_failed("cannot create a temporary directory")?;
        let mut failed_check =
            node_check::run(context).err().map(|why| ("--node-check".into(), why));
        let mut staged = options
            .stage
            .as_deref()
            .map(|source| StagedData::locate(context, source))
            .transpose()?;
        if let Some((staged, source)) = staged.as_mut().zip(options.stage.as_deref())
            && (placement.local_task, &failed_check) == (0, &None)
        {
            if placement.agent() == 0 {
                output.say(&format!("staging {} on each node", source.display()));
            }
            failed_check =
                staged.fill(source, placement.host())?.map(|why| ("--stage".into(), why));
        }
        let cache = CompileCache::restore(context, private.caches.as_deref(), &mut output);
        let topology = options.binds_cpus.then(|| Topology::observe(&placement.devices));
        let rendezvous = Rendezvous::new(placement, &options.endpoints, Some(run_dir));
        let role = if placement.agent() == 0 {
            let lock = RunDirLock::acquire(context)
                .map_err(|error| takeover::leave_bad_node(placement, &options.job, error));
            let server = ControlServer::open(&rendezvous, run_dir, poll.registry())?;
            let driver = LeaderDriver::new(context, lock, server, background.clone(), &mut output);
            AgentRole::Leader(Box::new(driver))
        } else {
            if placement.scheduler.keeps_nodes_apart() {
                output.say(&format!("waiting for {}", rendezvous.leader()));
            }
            let (run_dir, timeout) = (run_dir.clone(), options.job.join_timeout);
            let work = move || BackgroundResult::Connected(rendezvous.connect(&run_dir, timeout));
            background.spawn(work).or_failed(attempt)?;
            AgentRole::Connecting(Vec::new())
        };
        let stops = signals::set_of(Signal::stops(options.job.notice));
        let mut this = Self {
            context,
            signals: SignalReader::watch(&stops, poll.registry()).or_failed(attempt)?,
            poll,
            results,
            traces: TraceFiles::new(context, &mut output),
            output,
            agent: Traced::new(Instant::now(), options.job.clone(), trace_file::is_wanted()),
            clock: SuspendAwareClock::new(Instant::now()),
            workers: LocalWorkers::new(context, private, staged, cache, background)
                .or_failed(attempt)?,
            store_clients: StoreClients::default(),
            role,
            done: None,
            conclusion: None,
        };
        this.read_signals();
        this.settle();
        let task = TaskResources {
            place: Some((placement.host().into(), placement.local_task)),
            placed_as: placement.placed_as,
            nproc: Some(options.job.nproc),
            devices: placement.devices.clone(),
            cpus: Cpus::observe(),
            topology: topology.unwrap_or_default(),
            failed_check,
        };
        this.report(Report::Join { agent: placement.agent(), task });
        let conclusion = this.serve().unwrap_or_else(Conclusion::failed);
        Ok(this.finish(&conclusion))
    }

    fn serve(&mut self) -> Result<Conclusion> {
        let mut events = Events::with_capacity(256);
        loop {
            self.settle();
            let of_leader =
                self.role.leader().map(|leader| leader.take_trace()).unwrap_or_default();
            self.traces.write([self.agent.take_trace(), of_leader], &mut self.output);
            if let Some(conclusion) = self.conclusion.take() {
                return Ok(conclusion);
            }
            let timeout = self.timeout();
            match self.poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                polled => polled.or_failed("cannot poll")?,
            }
            // First, so that what a signal did to a worker is seen in its light.
            self.read_signals();
            for event in &events {
                self.dispatch(event.token());
            }
            if !self.is_output_paused() {
                self.workers.processes.pump(&mut self.output);
            }
            self.output.report_trouble();
        }
    }

    fn is_output_paused(&self) -> bool {
        self.output.is_congested() && !self.agent.is_ending()
    }

    fn timeout(&mut self) -> Duration {
        let (now, has_output) = (self.clock.now(), self.workers.processes.has_output_waiting());
        let of_leader = self.role.leader().and_then(|leader| leader.deadline());
        let recheck = (has_output || self.done.is_some()).then_some(now + RECHECK_INTERVAL);
        let pump = (has_output && !self.is_output_paused()).then_some(now);
        let all = [self.agent.deadline(), of_leader, recheck, pump].into_iter().flatten();
        let prompt = self.workers.processes.prompt_due().filter(|_| !self.is_output_paused());
        let longest = prompt.map_or(TICK, |at| at.saturating_duration_since(Instant::now()));
        all.map(|at| at.saturating_duration_since(now)).fold(longest, Duration::min)
    }

    fn read_signals(&mut self) {
        while let Some(signal) = self.signals.take() {
            self.tell_agent(AgentInput::Signal(signal));
            // The leader may be gone by now, and this agent has nothing to save.
            let AgentContext { launch, placement, .. } = self.context;
            let is_warning = signal.is_warning(launch.options.job.notice, placement.job.is_some());
            if matches!(self.role, AgentRole::Connecting(_)) && !is_warning {
                self.exit(exit::by_signal(signal.0), None);
            }
        }
    }

    fn tell_agent(&mut self, input: AgentInput) {
        self.agent.handle(self.clock.now(), input);
    }

    fn tell_leader(&mut self, input: LeaderInput) {
        if let AgentRole::Leader(driver) = &mut self.role {
            driver.handle(self.clock.now(), input, &mut self.output);
        }
    }

    fn report_failed_command(&mut self, message: String) {
        if let AgentRole::Leader(driver) = &self.role {
            driver.report_failed_command(message, &mut self.output);
        }
    }

    fn report_sample(&mut self, found: Option<Sample>) {
        if !matches!(self.role, AgentRole::Connecting(_)) {
            let sample = self.workers.sample(found);
            self.report(Report::Sample(Box::new(sample)));
        }
    }

    fn dispatch(&mut self, token: Token) {
        use PollSource::*;
        let ((source, index), registry) = (PollSource::of(token), self.poll.registry());
        match (source, &mut self.role) {
            (Threads, _) => {
                while let Ok(result) = self.results.try_recv() {
                    match result {
                        BackgroundResult::ForLeader(input) => self.tell_leader(input),
                        BackgroundResult::ForAgent(input) => self.tell_agent(input),
                        BackgroundResult::Warning(text) => self.output.warn(&text),
                        BackgroundResult::CommandFailed(message) => {
                            self.report_failed_command(message)
                        }
                        BackgroundResult::Sampled(sample) => self.report_sample(Some(sample)),
                        BackgroundResult::StoreRequest(request, client) => {
                            let ticket = self.store_clients.admit(client);
                            self.tell_agent(AgentInput::StoreRequest(ticket, request));
                        }
                        BackgroundResult::Connected(stream) => stream
                            .and_then(|stream| self.follow(stream).or_failed("lost the leader"))
                            .unwrap_or_else(|error| self.exit(error.code(), Some(error))),
                    }
                }
            }
            (Keeper | Stdout | Stderr | Channel, _) => {
                for event in self.workers.poll(token, registry, &mut self.output) {
                    self.tell_agent(AgentInput::Worker(index, event));
                }
            }
            (ControlListener, AgentRole::Leader(driver)) => driver.server.accept(registry),
            (Peer, AgentRole::Leader(driver)) => {
                let has_warned = driver.server.keyless_caller().is_some();
                while let Some(input) = driver.server.receive(index) {
                    driver.handle(self.clock.now(), input, &mut self.output);
                }
                if let Some(caller) = driver.server.keyless_caller().filter(|_| !has_warned) {
                    self.output.warn(&format!(
                        "{caller} cannot join without the job's key\n  help: {KEY_HELP}"
                    ));
                }
            }
            _ => self.read_orders(),
        }
    }

    fn read_orders(&mut self) {
        while let AgentRole::Follower(leader) = &mut self.role
            && let Some(incoming) = leader.receive()
        {
            let input = match incoming {
                Incoming::Message(order) => AgentInput::Order(order),
                Incoming::Invalid(_) | Incoming::Closed => AgentInput::LeaderLost,
            };
            if matches!(input, AgentInput::Order(Order::Exit) | AgentInput::LeaderLost) {
                self.role = AgentRole::Dismissed;
            }
            self.tell_agent(input);
        }
    }

    fn follow(&mut self, stream: std::net::TcpStream) -> io::Result<()> {
        let AgentRole::Connecting(waiting) = &mut self.role else { return Ok(()) };
        stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true))?;
        let (stream, token) = (TcpStream::from_std(stream), PollSource::Parent.token(0));
        let mut leader = JsonSocket::new(stream, self.poll.registry(), token)?;
        // The leader listens to nothing before the introduction.
        waiting.sort_by_key(|report| !matches!(report, Report::Join { .. }));
        for report in waiting {
            leader.send(report);
        }
        self.role = AgentRole::Follower(leader);
        self.tell_agent(AgentInput::LeaderFound);
        Ok(())
    }

    /// Runs the timers, then passes actions round until no machine has any left.
    fn settle(&mut self) {
        let now = self.clock.now();
        self.agent.run_timers(now);
        if self.clock.take_gap() {
            self.tell_leader(LeaderInput::Woke);
        }
        if let Some(leader) = self.role.leader() {
            leader.run_timers(now);
        }
        if let Some((done, _)) = self.done.take_if(|(_, by)| now >= *by || self.output.is_idle()) {
            self.report(done);
        }
        loop {
            while let Some(action) = self.agent.actions.pop_front() {
                self.perform(action);
            }
            let AgentRole::Leader(driver) = &mut self.role else { return };
            if let Some(order) = driver.orders.pop_front() {
                self.tell_agent(AgentInput::Order(order));
            } else if driver.machine.actions.is_empty() {
                return;
            } else if let Some(conclusion) = driver.perform(self.clock.now(), &mut self.output) {
                self.conclusion = Some(conclusion);
            }
        }
    }

    fn report(&mut self, report: Report) {
        match &mut self.role {
            AgentRole::Connecting(waiting) => waiting.push(report),
            AgentRole::Follower(leader) => leader.send(&report),
            _ => self.tell_leader(LeaderInput::Report(0, report)),
        }
    }

    fn perform(&mut self, action: AgentAction) {
        let is_follower = matches!(self.role, AgentRole::Follower(_));
        if matches!(action, AgentAction::Report(Report::Workers(_, WorkerReport::Done))) {
            self.report_sample(None);
        }
        match action {
            AgentAction::Report(done @ Report::Workers(_, WorkerReport::Done)) if is_follower => {
                self.done = Some((done, self.clock.now() + DONE_TIMEOUT))
            }
            AgentAction::Report(report) => self.report(report),
            AgentAction::Spawn(start) => self.spawn(&start),
            AgentAction::Write(order) => {
                let number = order.number;
                if let Err(why) = self.workers.write(order) {
                    self.tell_agent(AgentInput::Written(number, Err(why.into())));
                }
            }
            AgentAction::Store(order) => {
                let number = order.number;
                if let Err(why) = self.workers.store(order) {
                    let reply = StoreReply::failed(why.to_string());
                    self.tell_agent(AgentInput::Stored(number, reply));
                }
            }
            AgentAction::StoreReply(ticket, reply) => self.store_clients.answer(ticket, &reply),
            AgentAction::OpenSlots(index, newest) => self.workers.open_slots(index, newest),
            AgentAction::Worker(index, command) => self.workers.perform(index, command),
            AgentAction::Warn(text) => self.output.warn(&text),
            AgentAction::Exit(code, error) => self.exit(code, error),
        }
    }

    fn spawn(&mut self, start: &StartOrder) {
        if let Err(why) = self.workers.spawn(start, self.poll.registry(), &mut self.output) {
            self.tell_agent(AgentInput::NotSpawned(WorkerExit::not_started("its keeper", &why)));
        }
    }

    fn exit(&mut self, code: u8, error: Option<Error>) {
        let error =
            error.map(|error| error.note(format_args!("(on {})", self.context.placement.host())));
        let conclusion = Conclusion { outcome: Finished, code, remark: None, error, cause: None };
        self.conclusion.get_or_insert(conclusion);
    }

    /// They are read back from the record, on a thread in case its file system hangs.
    fn say_findings(&mut self) {
        if matches!(&self.role, AgentRole::Leader(driver) if driver.has_a_record())
            && self.output.are_files_idle()
        {
            let run_dir = self.context.run_dir.clone();
            let read = move || findings::read(&run_dir).unwrap_or_default();
            for finding in background::within(FINAL_OUTPUT_TIMEOUT, read).unwrap_or_default() {
                self.output.say(&format!("finding: {finding}"));
            }
        }
    }

    /// Names a run directory that the same command would not find again.
    fn point_to_files(&mut self, conclusion: &Conclusion) {
        let AgentContext { placement, launch, run_dir } = self.context;
        let is_temporary = launch.location == RunDirLocation::Temporary;
        let is_at_risk = match launch.location {
            RunDirLocation::OfJob(_) => ![Finished, Requeued].contains(&conclusion.outcome),
            _ => is_temporary,
        };
        let has_files = || {
            let run_dir = run_dir.clone();
            background::within(FINAL_OUTPUT_TIMEOUT, move || run_dir.has_files_from_workers())
        };
        if is_at_risk && placement.agent() == 0 && has_files() == Some(true) {
            let advice = format!("to go on with them, pass --run-dir {run_dir}");
            self.output.say(&format!("the workers left files; {advice}"));
        } else if is_temporary && launch.routing.leaves_output_only_in_the_run_dir() {
            self.output.say(&format!("the redirected output is in {}", run_dir.logs(1).display()));
        }
    }

    fn flush_last_words(&mut self) {
        let (start, timeout) = (Instant::now(), FINAL_OUTPUT_TIMEOUT);
        self.output.flush(timeout, timeout, || start.elapsed() > timeout);
    }

    fn await_record(&mut self, conclusion: &Conclusion) {
        let run_dir = self.context.run_dir;
        let is_interrupted = || is_interrupted(&self.signals, self.context);
        if let AgentRole::Leader(driver) = &self.role
            && let Some(record) = driver.last_record(self.clock.now(), conclusion.outcome)
            && record.await_disk(run_dir, &mut self.output, is_interrupted)
        {
            self.flush_last_words();
        }
    }

    fn finish_commands(&mut self, conclusion: &Conclusion) {
        let AgentRole::Leader(driver) = &mut self.role else { return };
        let is_interrupted = || is_interrupted(&self.signals, self.context);
        driver.finish_commands(self.clock.now(), conclusion, &mut self.output, is_interrupted);
        while let Ok(result) = self.results.try_recv() {
            if let BackgroundResult::CommandFailed(message) = result {
                self.report_failed_command(message);
            }
        }
        if !self.output.is_idle() {
            self.output.write_back();
            self.flush_last_words();
        }
    }

    /// Prints the last word, and only then lets the followers go: under `srun -K` the first task
    /// to exit ends the others.
    fn finish(mut self, conclusion: &Conclusion) -> u8 {
        let placement = self.context.placement;
        let (start, is_finished) = (Instant::now(), conclusion.code == exit::FINISHED);
        // Once the job is requeued Slurm sends TERM, which is no reason to drop its last lines.
        let cuts_short = |signal| signal == Signal::INT || (is_finished && signal == Signal::TERM);
        let is_interrupted = || {
            self.signals.take().is_some_and(cuts_short)
                || (!is_finished && start.elapsed() > FINAL_OUTPUT_TIMEOUT)
        };
        self.output.clear_bars();
        // The leader waits for the disk below, once it has had its say.
        let is_leader = matches!(self.role, AgentRole::Leader(_));
        let disk_timeout = if is_leader { FINAL_OUTPUT_TIMEOUT } else { READER_TIMEOUT };
        self.output.flush(READER_TIMEOUT, disk_timeout, is_interrupted);
        if conclusion.error.is_some()
            && matches!(&self.role, AgentRole::Leader(driver) if !driver.server.has_no_peers())
        {
            std::thread::sleep(FORWARDING_TIME);
        }
        self.say_findings();
        self.point_to_files(conclusion);
        if let Some(remark) = &conclusion.remark {
            self.output.say(remark);
        }
        if let Some(error) = &conclusion.error {
            self.output.error(error);
        }
        let is_unexplained = !is_finished && conclusion.error.is_none() && placement.agent() > 0;
        if is_unexplained && placement.scheduler.keeps_nodes_apart() {
            self.output.say("the job has ended unfinished; the output of node 0 says why");
        }
        self.flush_last_words();
        self.finish_commands(conclusion);
        self.await_record(conclusion);
        if let Some(packer) = self.workers.packer.take() {
            packer.end(is_finished, || self::is_interrupted(&self.signals, self.context));
        }
        match std::mem::replace(&mut self.role, AgentRole::Dismissed) {
            AgentRole::Leader(mut driver) => {
                driver.server.dismiss(&mut self.poll, DISCONNECT_TIMEOUT)
            }
            role @ (AgentRole::Follower(_) | AgentRole::Dismissed) if self.agent.is_cut_off() => {
                let was_closed = matches!(role, AgentRole::Dismissed);
                // The close tells the leader that this node lives.
                drop(role);
                let takes_signal = || self.signals.take().is_some();
                let code = orphan::after_losing_leader(self.context, was_closed, takes_signal);
                return code.unwrap_or(conclusion.code);
            }
            _ => {}
        }
        conclusion.code
    }
}
