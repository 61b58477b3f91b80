//! The leader's I/O: the run directory, the followers, and Slurm's commands.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime};

use ddpl_shared::error::{Context, Error, ErrorKind, Result};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::events::{History, RunEvent, RunOutcome};

use super::background::{BackgroundResult, BackgroundTasks};
use super::control::PORTS;
use super::control::server::ControlServer;
use super::divergence_advice::add_advice;
use super::job_controller::{JobController, look_up_submission};
use super::job_dirs::Bookmark;
use super::last_record::LastRecord;
use super::mark_writer::change_marks;
use super::metrics_writer::MetricsWriter;
use super::on_resume::Search;
use super::output::Output;
use super::performance_writer::PerformanceWriter;
use super::requeue_pool::RequeuePool;
use super::run_dir_lock::RunDirLock;
use super::run_dir_watch::RunDirWatch;
use super::user_commands::at_end::{self, JobEnd};
use super::user_commands::at_milestones::MilestoneCommands;
use super::user_commands::{END_TIMEOUT, STOP_TIMEOUT, waiting_for};
use super::{AgentContext, RunDirLocation, any_address_like, master_addr, trace_file};
use crate::cluster::slurm::comment::EndingNote;
use crate::cluster::slurm::controller::{self, SlurmError, TimeLimit};
use crate::cluster::slurm::{SlurmJob, hostlist};
use crate::job::attempt::{Attempt, Obstacle};
use crate::job::leader::{
    Conclusion, JobInfo, Leader, LeaderAction, LeaderInput, LeaderSettings, StartPlan,
};
use crate::job::protocol::{Order, Report, StartOrder, WorkerReport};
use crate::job::trace::Traced;
use crate::record::submissions::Submission;
use crate::record::{cancel_request, stack_request};
use crate::source::snapshot::name_files;

const PORT_TRIES: usize = 32;

pub(super) struct LeaderDriver<'a> {
    context: AgentContext<'a>,
    pub machine: Traced<Leader>,
    pub server: ControlServer,
    background: BackgroundTasks,
    /// It is absent if the directory was refused, and then only a trace is written to it.
    lock: Option<RunDirLock>,
    metrics: MetricsWriter<'a>,
    performance: Option<PerformanceWriter<'a>>,
    last_port: Option<u16>,
    /// They include those of the job's earlier runs.
    bad_nodes: Vec<String>,
    cleared_nodes: Vec<String>,
    next_link: Arc<OnceLock<Option<String>>>,
    milestone_commands: Option<MilestoneCommands>,
    /// It outlasts the lock.
    run: Option<u32>,
    /// Slurm's commands are missing here, so it is the batch script that may requeue the job.
    lacks_slurm: bool,
    /// These are for the agent in this process.
    pub orders: VecDeque<Order>,
}

impl<'a> LeaderDriver<'a> {
    pub fn new(
        context: AgentContext<'a>,
        lock: Result<RunDirLock>,
        server: ControlServer,
        background: BackgroundTasks,
        output: &mut Output,
    ) -> Self {
        let AgentContext { placement, launch, run_dir } = context;
        let time = |(start, end)| TimeLimit::between(start, end, SystemTime::now());
        let job = placement.job.as_ref();
        let (id, requeues) = (job.map(|job| job.exact_id()), job.map_or(0, |job| job.requeues));
        let time = job.and_then(|job| job.start_and_end).and_then(time);
        let is_login = job.is_some_and(|job| job.is_login);
        let place_in_array = job.and_then(|job| job.place_in_array);
        let settings = LeaderSettings {
            nodes: placement.nodes.clone(),
            agent_nodes: placement.agent_nodes().collect(),
            options: launch.options.job.clone(),
            job: id.clone().map(|id| JobInfo { id, requeues, place_in_array, time, is_login }),
            allow_changes: launch.options.allow_changes,
            history: lock.as_ref().map(|lock| lock.history.clone()).unwrap_or_default(),
        };
        let History { bad_nodes, cleared_nodes, .. } = settings.history.clone();
        let mut machine = Traced::<Leader>::new(Instant::now(), settings, trace_file::is_wanted());
        // The followers must hear of a refusal, so it goes the way of any other failure.
        let lock =
            lock.map_err(|error| machine.handle(Instant::now(), LeaderInput::Refuse(error))).ok();
        let next_link = Arc::default();
        if let Some(lock) = &lock {
            let run = lock.claim.run;
            output.keep_messages_in(&run_dir.logs(run).join("ddpl.log"));
            let (version, nodes) = (env!("CARGO_PKG_VERSION").into(), placement.nodes.clone());
            let element = job.filter(|job| job.array.is_some()).map(SlurmJob::name);
            let event = RunEvent::RunStarted { version, job: id, element, requeues, nodes };
            output.record(run_dir, run, event);
            for warning in placement.warnings.iter().chain(&lock.warnings) {
                output.warn(warning);
            }
            let link = job.filter(|_| launch.options.job.is_chained).map(SlurmJob::name);
            let (run_dir, next_link) = (run_dir.clone(), Arc::clone(&next_link));
            let (named_configs, background) = (lock.named_configs.clone(), background.clone());
            RunDirWatch { run_dir, run, link, next_link, named_configs, background }.start();
        }
        if let Some(lock) = lock.as_ref().filter(|lock| !lock.changed_files.is_empty()) {
            let files = lock.changed_files.clone();
            let help = match launch.program.options.frozen {
                Some(_) => "",
                None => {
                    "\n  help: with ddpl submit --freeze, a job keeps the code that it was submitted with"
                }
            };
            output.warn(&format!(
                "the code has changed since the last run: {}{help}",
                name_files(&files)
            ));
            output.record(run_dir, lock.claim.run, RunEvent::CodeChanged { files });
        }
        let metrics = MetricsWriter::new(run_dir, lock.as_ref().map_or(0, |lock| lock.claim.run));
        let (last_port, orders) = Default::default();
        let start_commands = |line| {
            let started = MilestoneCommands::start(line, run_dir.clone(), background.clone());
            started.map_err(|why| output.warn(&format!("cannot run --on-checkpoint: {why}"))).ok()
        };
        let on_checkpoint = launch.options.on_checkpoint.clone().filter(|_| lock.is_some());
        let milestone_commands = on_checkpoint.and_then(start_commands);
        let run = lock.as_ref().map(|lock| lock.claim.run);
        let performance = lock.as_ref().map(|_| PerformanceWriter::new(run_dir));
        Self {
            context,
            machine,
            server,
            background,
            lock,
            metrics,
            performance,
            last_port,
            bad_nodes,
            cleared_nodes,
            next_link,
            milestone_commands,
            run,
            lacks_slurm: false,
            orders,
        }
    }

    /// Samples only inform, so they go past the machine.
    pub fn handle(&mut self, now: Instant, input: LeaderInput, output: &mut Output) {
        match input {
            LeaderInput::Report(agent, Report::Sample(sample)) => {
                let first_step = self
                    .performance
                    .as_mut()
                    .and_then(|writer| writer.hear(now, agent, *sample, output));
                if let Some(age) = first_step.filter(|_| !self.metrics.has_begun()) {
                    self.record(RunEvent::StepsSeen { age: (age * 1e3).round() / 1e3 }, output);
                }
            }
            input => {
                if let LeaderInput::Report(_, Report::Workers(_, WorkerReport::Failed(failure))) =
                    &input
                    && failure.symptom.is_out_of_memory
                    && let Some(writer) = &mut self.performance
                {
                    writer.killed_for_memory(now, failure.rank);
                }
                self.lacks_slurm |=
                    matches!(input, LeaderInput::Status(Err(SlurmError::Unavailable(_))));
                self.machine.handle(now, input)
            }
        }
    }

    /// Carries out the leader's next action. Returns the conclusion if that ends the run.
    pub fn perform(&mut self, now: Instant, output: &mut Output) -> Option<Conclusion> {
        match self.machine.actions.pop_front()? {
            LeaderAction::Start(plan) => {
                if let Some(writer) = &mut self.performance {
                    writer.workers_start(now, plan.generation);
                }
                if let Err(error) = self.start(plan, output) {
                    self.machine.handle(now, LeaderInput::NotStarted(error));
                }
            }
            LeaderAction::FindCheckpoint => {
                let AgentContext { placement, launch, run_dir } = self.context;
                let search = Search {
                    on_resume: launch.program.options.on_resume.clone().unwrap_or_default(),
                    run_dir: run_dir.clone(),
                    is_requeued: placement.job.as_ref().is_some_and(|job| job.requeues > 0),
                    allow_changes: launch.options.allow_changes,
                };
                let search =
                    move || BackgroundResult::ForLeader(LeaderInput::FoundCheckpoint(search.run()));
                if let Err(why) = self.background.spawn(search) {
                    let error = Error::failed(format_args!("cannot start a thread: {why}"));
                    self.machine.handle(now, LeaderInput::NotStarted(error));
                }
            }
            LeaderAction::ChangeMarks(step, change) => {
                let (run_dir, background) = (self.context.run_dir.clone(), self.background.clone());
                output.then(move || {
                    if let Err(why) = change_marks(&run_dir, step, change) {
                        let text = format!("cannot record that step {step} is to be kept: {why}");
                        background.send(BackgroundResult::Warning(text));
                    }
                    background.send(BackgroundResult::ForLeader(LeaderInput::Marked(step)));
                    Ok(())
                });
            }
            LeaderAction::HangUp(agent) => self.server.hang_up(agent),
            LeaderAction::Tell(agent, order) => self.tell(agent, order),
            LeaderAction::Broadcast(order) => self.broadcast(order),
            LeaderAction::AskSlurm => self.ask_slurm(now, controller::status, LeaderInput::Status),
            LeaderAction::LookUpSubmission { time_min } => {
                let run_dir = self.context.run_dir.clone();
                let job = self.context.placement.job.clone()?;
                let ask = move |_: &str| look_up_submission(&job, Some(&run_dir), time_min);
                self.ask_slurm(now, ask, LeaderInput::LookedUp)
            }
            LeaderAction::RequestTime(request) => {
                let update = move |id: &str| controller::request_time(id, request);
                self.ask_slurm(now, update, LeaderInput::TimeRequested)
            }
            LeaderAction::AttemptVerdict(facts, last_status) => {
                let (bad, cleared) = (self.bad_nodes.clone(), self.cleared_nodes.clone());
                let least_nodes = self.context.launch.options.job.least_nodes();
                let pool = RequeuePool::of(self.context);
                let attempt = move |id: &str| {
                    let controller = &mut JobController {
                        id,
                        bad_nodes: &bad,
                        cleared_nodes: &cleared,
                        least_nodes,
                        pool: pool.as_ref(),
                    };
                    LeaderInput::Attempted(Attempt::make(id, facts, last_status, controller))
                };
                if let Err(why) = self.call_slurm(attempt) {
                    let id = self.context.placement.job.as_ref().map(SlurmJob::exact_id);
                    let failed =
                        Attempt::failed(&id.unwrap_or_default(), &why, Some(Obstacle::Refused));
                    self.machine.handle(now, LeaderInput::Attempted(failed));
                }
            }
            LeaderAction::Record(event) => {
                match (&event, &mut self.performance) {
                    (RunEvent::BadNode { node, .. }, _) => {
                        self.cleared_nodes.retain(|cleared| cleared != node);
                        self.bad_nodes.push(node.clone());
                    }
                    (RunEvent::NodeCleared { node }, _) => {
                        self.bad_nodes.retain(|bad| bad != node);
                        self.cleared_nodes.push(node.clone());
                    }
                    (RunEvent::Saved { .. }, _) => {
                        self.with_bookmark(Bookmark::set, output);
                        self.milestone_commands
                            .iter()
                            .for_each(MilestoneCommands::look_for_milestones);
                    }
                    (RunEvent::Stopping { .. }, _) => self.with_bookmark(Bookmark::set, output),
                    (RunEvent::TimeLimit { left, .. }, Some(writer)) => {
                        writer.set_time_left(now, *left)
                    }
                    _ => {}
                }
                self.record(event, output)
            }
            LeaderAction::Say(text) => output.say(&text),
            LeaderAction::Warn(text) => output.warn(&text),
            LeaderAction::Began(step, total) => {
                let AgentContext { launch, run_dir, .. } = self.context;
                if self.lock.as_mut().is_some_and(|lock| std::mem::take(&mut lock.owes_experiment))
                {
                    let (experiment, run_dir) = (launch.experiment.clone(), run_dir.clone());
                    output.then(move || experiment.record(&run_dir, true));
                }
                self.metrics.began(step, total, output);
            }
            LeaderAction::Stepped(step) => self.metrics.stepped(now, step, output),
            LeaderAction::Log { step, values } => self.metrics.log(step, &values, output),
            LeaderAction::ShowStacks(text) => {
                let (run_dir, run) = (self.context.run_dir.clone(), self.lock.as_ref()?.claim.run);
                output.then(move || stack_request::answer_all(&run_dir, run, &text));
            }
            LeaderAction::End(conclusion) => {
                if let Some(writer) = &mut self.performance {
                    writer.write(now, output);
                }
                return Some(self.end(conclusion, output));
            }
        }
        None
    }

    fn tell(&mut self, agent: usize, order: Order) {
        if agent == 0 { self.orders.push_back(order) } else { self.server.tell(agent, &order) }
    }

    fn broadcast(&mut self, order: Order) {
        self.server.broadcast(&order);
        self.orders.push_back(order);
    }

    fn record(&self, event: RunEvent, output: &mut Output) {
        if let Some(run) = self.run {
            output.record(self.context.run_dir, run, event);
        }
    }

    pub fn report_failed_command(&self, message: String, output: &mut Output) {
        output.warn(&message);
        self.record(RunEvent::CommandFailed { message }, output);
    }

    /// It blocks, and comes after any requeue.
    pub fn finish_commands(
        &mut self,
        now: Instant,
        conclusion: &Conclusion,
        output: &mut Output,
        is_interrupted: impl Fn() -> bool,
    ) {
        let AgentContext { placement, launch, run_dir } = self.context;
        let Conclusion { outcome, code: exit_code, .. } = *conclusion;
        let goes_on = [RunOutcome::Requeued, RunOutcome::Unfinished].contains(&outcome);
        let time_left = self.machine.last_moment().map(|end| end.saturating_duration_since(now));
        let timeout = (END_TIMEOUT.min(time_left.unwrap_or(END_TIMEOUT)) / 2).max(STOP_TIMEOUT);
        if let Some(commands) = self.milestone_commands.take() {
            let timeout = if goes_on { STOP_TIMEOUT } else { timeout };
            commands
                .finish(!goes_on, waiting_for("--on-checkpoint", timeout, output, &is_interrupted));
        }
        let is_undecided = outcome == RunOutcome::Unfinished && self.lacks_slurm;
        let Some(line) = launch.options.on_end.as_ref().filter(|_| !is_undecided) else { return };
        if let Some(run) = self.run {
            let run_dir = run_dir.clone();
            output.then(move || at_end::take_back(&run_dir, run));
        }
        let end = JobEnd {
            run_dir: Some(run_dir.clone()),
            job: placement.job.clone(),
            outcome,
            exit_code,
        };
        let told = end.announce(line, waiting_for("--on-end", timeout, output, &is_interrupted));
        if let Err(message) = told {
            self.report_failed_command(message, output);
        }
    }

    fn with_bookmark(&self, work: fn(&Bookmark), output: &mut Output) {
        if let Some(bookmark) = self.lock.as_ref().and_then(|lock| lock.bookmark.clone()) {
            output.then(move || {
                work(&bookmark);
                Ok(())
            });
        }
    }

    fn ask_slurm<T: 'static>(
        &mut self,
        now: Instant,
        ask: impl Fn(&str) -> Result<T, SlurmError> + Send + 'static,
        as_input: fn(Result<T, SlurmError>) -> LeaderInput,
    ) {
        if let Err(why) = self.call_slurm(move |id| as_input(ask(id))) {
            self.machine.handle(now, as_input(Err(SlurmError::Failed(why))));
        }
    }

    fn call_slurm(
        &self,
        call: impl Fn(&str) -> LeaderInput + Send + 'static,
    ) -> Result<(), String> {
        let Some(job) = self.context.placement.job.clone() else { return Ok(()) };
        let work = move || BackgroundResult::ForLeader(call(&job.exact_id()));
        self.background.spawn(work).map_err(|why| format!("cannot start a thread: {why}"))
    }

    fn start(&mut self, plan: StartPlan, output: &mut Output) -> Result<()> {
        let StartPlan {
            generation,
            assignments,
            agent_nodes: nodes,
            gpus,
            lost_nodes,
            copy,
            checkpoint,
        } = plan;
        let AgentContext { launch, run_dir, .. } = self.context;
        self.close_server(output);
        self.metrics.workers_start(output);
        let endpoints = &launch.options.endpoints;
        let mut remote = (0..nodes.len()).filter(|&agent| nodes[agent] > 0);
        let address = remote.find_map(|agent| self.server.address_used_by(agent));
        let address = address.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let given = endpoints.master_addr.as_ref().or(endpoints.local_addr.as_ref());
        // Kubeflow, or a user, may tell the first node that the master is itself.
        let given = given.filter(|host| !master_addr::is_loopback(host) || address.is_loopback());
        let first = assignments.iter().position(|own| own.iter().any(|worker| worker.rank == 0));
        let elsewhere =
            first.filter(|&agent| nodes[agent] > 0).and_then(|agent| self.server.address_of(agent));
        let master_addr = elsewhere.map(|address| address.to_string()).or(given.cloned());
        let master_addr = master_addr.unwrap_or_else(|| address.to_string());
        let master_port = match (endpoints.master_port, elsewhere) {
            (Some(port), _) => port,
            (None, Some(_)) => unlikely_port()?,
            (None, None) => free_port(address, self.last_port)?,
        };
        self.last_port = Some(master_port);

        let mut ranks = vec![Vec::new(); nodes.last().map_or(0, |last| last + 1)];
        for (&node, own) in nodes.iter().zip(&assignments) {
            ranks[node].extend(own.iter().map(|worker| worker.rank));
        }
        let mut counts = Vec::from_iter(ranks.iter().map(Vec::len));
        let world_size = counts.iter().sum::<usize>() as u32;
        for &node in lost_nodes.iter().rev() {
            counts.remove(node);
        }
        let workers_per_node = hostlist::compress_counts(&counts);
        let run = self.lock.as_ref().map_or(0, |lock| lock.claim.run);
        if launch.location != RunDirLocation::Temporary {
            let size = format!("{world_size} worker(s) on {} node(s)", counts.len());
            output.say(&format!("starting {size}, in {run_dir} (run {run})"));
        }
        if let Some(parent) = self.lock.as_ref().and_then(|lock| lock.parent.as_ref()) {
            let name = RunDir::new(parent.run_dir.clone()).name();
            output.say(&format!("this run has branched from step {} of {name}", parent.step));
        }
        if let Some(path) = &checkpoint {
            output.say(&format!("resuming from {path}"));
        }
        for (agent, assignments) in assignments.into_iter().enumerate() {
            let start = StartOrder {
                assignments,
                generation,
                lost_nodes: lost_nodes.clone(),
                ranks_on_node: ranks[nodes[agent]].clone(),
                workers_per_node: workers_per_node.clone(),
                leader_address: address,
                master_addr: master_addr.clone(),
                master_port,
                run,
                checkpoint: checkpoint.clone(),
                copy,
            };
            self.tell(agent, Order::Start(start));
        }
        let is_given_a_checkpoint = checkpoint.is_some();
        let event = RunEvent::WorkersStarted {
            world_size,
            gpus: Some(gpus),
            master_addr,
            master_port,
            is_given_a_checkpoint,
        };
        self.record(event, output);
        Ok(())
    }

    /// Returns whether this run has written to the run directory.
    pub fn has_a_record(&self) -> bool {
        self.performance.is_some()
    }

    /// Returns nothing if the run directory was refused.
    pub fn last_record(&self, now: Instant, outcome: RunOutcome) -> Option<LastRecord> {
        let job = self.context.placement.job.as_ref().filter(|job| !job.is_login);
        let note = match outcome {
            RunOutcome::Finished => {
                Some(EndingNote::Finished).zip(self.next_link.get().cloned().flatten())
            }
            // By the record so far, the batch script would requeue the job.
            RunOutcome::Failed => job.map(|job| (EndingNote::Failed(job.requeues), job.exact_id())),
            _ => None,
        };
        let end = self.machine.last_moment().filter(|_| outcome != RunOutcome::Requeued);
        let time_left = end.map(|end| end.saturating_duration_since(now));
        self.has_a_record().then_some(LastRecord { time_left, note })
    }

    /// Has Slurm record a cancel, and not a failure. A job that ddpl did not submit may do more.
    fn cancel_job_if_asked(&self, run: u32, conclusion: &Conclusion, output: &mut Output) {
        let job = self.context.placement.job.as_ref();
        let job = job.filter(|_| conclusion.outcome == RunOutcome::Cancelled);
        let Some(job) = job.cloned() else { return };
        let run_dir = self.context.run_dir.clone();
        output.then(move || {
            if cancel_request::is_made(&run_dir, run)
                && Submission::has_made(&run_dir, &[job.name(), job.exact_id()])
            {
                let _ = controller::cancel(&[&job.exact_id()], None);
            }
            Ok(())
        });
    }

    fn close_server(&mut self, output: &mut Output) {
        for file in self.server.close() {
            output.then(move || file.close());
        }
    }

    fn end(&mut self, mut conclusion: Conclusion, output: &mut Output) -> Conclusion {
        conclusion.error = conclusion.error.map(|error| match error.kind {
            ErrorKind::Diverged => add_advice(error, self.context),
            _ => error,
        });
        let Conclusion { outcome, code: exit_code, .. } = conclusion;
        let steps = self.metrics.write_progress(output);
        // Whoever sees the end must find the last metrics too.
        output.write_back();
        if let Some(error) = &conclusion.error {
            let cause = conclusion.cause.clone();
            self.record(RunEvent::Failed { message: error.text(), cause }, output);
        }
        self.record(RunEvent::RunEnded { outcome, exit_code, steps }, output);
        if ![RunOutcome::Requeued, RunOutcome::Unfinished].contains(&outcome) {
            self.with_bookmark(Bookmark::remove, output);
        }
        if let Some(RunDirLock { claim, named_configs, .. }) = self.lock.take() {
            let frozen = self.context.launch.program.options.frozen.clone();
            output.then(move || named_configs.map_or(Ok(()), |named| named.note_reads()));
            output.then(move || frozen.map_or(Ok(()), |frozen| frozen.deliver_outputs()));
            self.cancel_job_if_asked(claim.run, &conclusion, output);
            output.then(claim.into_release());
        }
        if let Some(pool) = RequeuePool::of(self.context) {
            output.then(move || {
                let _ = pool.leave(&[]);
                Ok(())
            });
        }
        self.close_server(output);
        self.broadcast(Order::Ended(exit_code));
        conclusion
    }
}

/// The port is below those that the kernel gives out, so only a server could have it.
fn unlikely_port() -> Result<u16> {
    let draw = getrandom::u32().or_failed("cannot choose a port for the workers")?;
    Ok(PORTS.start + draw as u16 % PORTS.len() as u16)
}

/// PyTorch's store listens on every address, so the port must be free on all of them. One that the
/// kernel chose could be its choice for another program too, while the workers start.
fn free_port(address: IpAddr, last: Option<u16>) -> Result<u16> {
    let mut outcome = Err(io::ErrorKind::AddrInUse.into());
    for _ in 0..PORT_TRIES {
        let port = unlikely_port()?;
        if Some(port) != last {
            outcome = TcpListener::bind((any_address_like(address), port)).map(|_| port);
        }
        if outcome.is_ok() {
            break;
        }
    }
    outcome.or_failed("cannot find a free port for the workers")
}
