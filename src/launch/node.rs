//! The loop of one agent: events in, state machines, actions out.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Poll};

use super::control::{self, Rendezvous};
use super::head::Head;
use super::link::{Incoming, Link};
use super::output::Output;
use super::process::environment::Setting;
use super::process::private::Private;
use super::process::program::Flavour;
use super::process::signals::Signals;
use super::process::worker::Workers;
use super::token::Source;
use super::wakeups::{Outcome, Wakeups};
use super::{Home, Launch, heir};
use crate::awake::{Awake, TICK};
use crate::cluster::{Cpus, Placement, Topology};
use crate::error::{Context, Error, Result, exit};
use crate::job::agent::{self, Agent};
use crate::job::layout::Task;
use crate::job::leader;
use crate::job::leader::requeue::Conclusion;
use crate::job::protocol::{Order, Report};
use crate::job::signal::Signal;
use crate::record::{RunDir, events};

/// How often to look again while waiting for a writing thread.
const RECHECK: Duration = Duration::from_millis(2);
/// How long a follower's output may hold back its "done", after which the leader's report prints.
const DONE_PATIENCE: Duration = Duration::from_millis(500);
/// For the followers' last lines to get through srun before the leader's report.
const FORWARDING_TIME: Duration = Duration::from_millis(100);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(2);
/// How long a job that has finished waits for a reader that has stalled.
const READER_PATIENCE: Duration = Duration::from_secs(30);
/// How long any other job waits for its output to be read, and then again for its last message.
const LAST_WORDS_PATIENCE: Duration = Duration::from_secs(2);

enum Role<'a> {
    Leader(Box<Head<'a>>),
    /// The reports that wait for the connection.
    Dialling(Vec<Report>),
    Follower(Link<TcpStream>),
    Dismissed,
}

pub struct Node<'a> {
    placement: &'a Placement,
    launch: &'a Launch,
    run_dir: &'a RunDir,
    private: Private,
    clock: Awake,
    poll: Poll,
    signals: Signals,
    wakeups: Wakeups,
    output: Output,
    agent: Agent,
    workers: Workers,
    role: Role<'a>,
    /// When to report "done" even if the output is still not written.
    done_by: Option<Instant>,
    /// A follower's own end.
    conclusion: Option<Conclusion>,
}

impl<'a> Node<'a> {
    pub fn run(placement: &'a Placement, launch: &'a Launch, run_dir: &'a RunDir) -> Result<u8> {
        let attempt = "cannot set up the launcher";
        let poll = Poll::new().or_failed(attempt)?;
        let wakeups = Wakeups::new(poll.registry()).or_failed(attempt)?;
        let mut output = Output::new().or_failed(attempt)?;
        let private =
            Private::create(&launch.program).or_failed("cannot create a temporary directory")?;
        let topology = if launch.options.binds_cpus {
            Topology::observe(&placement.devices)
        } else {
            Topology::default()
        };
        let rendezvous = Rendezvous::new(placement, &launch.options.meeting, Some(run_dir));
        let role = if placement.agent() == 0 {
            Role::Leader(Box::new(Head::open(
                placement,
                launch,
                run_dir,
                &rendezvous,
                poll.registry(),
                &mut output,
            )?))
        } else {
            let (run_dir, patience) = (run_dir.clone(), launch.options.join_timeout);
            if placement.scheduler.keeps_nodes_apart() {
                output.say(&format!("waiting for {}", rendezvous.leader()));
            }
            wakeups
                .spawn(move || Outcome::Dialled(rendezvous.dial(&run_dir, patience)))
                .or_failed(attempt)?;
            Role::Dialling(Vec::new())
        };
        let mut node = Self {
            placement,
            launch,
            run_dir,
            signals: Signals::watch(Signal::STOPS, poll.registry()).or_failed(attempt)?,
            private,
            clock: Awake::new(Instant::now()),
            poll,
            wakeups,
            output,
            agent: Agent::new(
                launch.options.notice_signal,
                launch.program.flavour == Flavour::Trainer,
            ),
            workers: Workers::default(),
            role,
            done_by: None,
            conclusion: None,
        };
        node.read_signals();
        node.settle();
        node.report(Report::Join {
            agent: placement.agent(),
            task: Task {
                place: Some((placement.host().into(), placement.local_task)),
                nproc: Some(launch.options.nproc),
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
            let of_leader =
                if let Role::Leader(head) = &mut self.role { head.conclusion.take() } else { None };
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
            events.iter().for_each(|event| self.dispatch(event.token().into()));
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
        let of_leader =
            if let Role::Leader(head) = &self.role { head.machine.deadline() } else { None };
        let timers = [self.agent.deadline(), of_leader]
            .into_iter()
            .flatten()
            .map(|at| at.saturating_duration_since(now));
        let pipes = self
            .workers
            .has_output_waiting()
            .then(|| if self.is_output_paused() { RECHECK } else { Duration::ZERO });
        timers.chain(pipes).chain(self.done_by.map(|_| RECHECK)).fold(TICK, Duration::min)
    }

    fn read_signals(&mut self) {
        while let Some(signal) = self.signals.take() {
            self.tell_agent(agent::Input::Signal(signal));
            // The leader may be gone by now, and this agent has nothing to save.
            if matches!(self.role, Role::Dialling(_))
                && ![Signal::USR1, Signal::USR2].contains(&signal)
            {
                self.exit(exit::by_signal(signal.0), None);
            }
        }
    }

    fn tell_agent(&mut self, input: agent::Input) {
        self.agent.handle(self.clock.now(), input);
    }

    fn dispatch(&mut self, source: Source) {
        match (source, &mut self.role) {
            (Source::Threads, _) => {
                while let Some(outcome) = self.wakeups.take() {
                    self.collect(outcome);
                }
            }
            (Source::Worker(index, part), _) => {
                for event in self.workers.poll(index, part, self.poll.registry(), &mut self.output)
                {
                    self.tell_agent(agent::Input::Worker(index, event));
                }
            }
            (Source::Door, Role::Leader(head)) => head.door.accept(self.poll.registry()),
            (Source::Peer(peer), Role::Leader(head)) => {
                while let Some(input) = head.door.receive(peer) {
                    head.machine.handle(self.clock.now(), input);
                }
            }
            (Source::Leader, Role::Follower(link)) => {
                link.flush();
                while let Some(incoming) = link.receive() {
                    let is_last = !matches!(incoming, Incoming::Message(ref order) if !matches!(order, Order::Exit));
                    let input = if let Incoming::Message(order) = incoming {
                        agent::Input::Order(order)
                    } else {
                        agent::Input::LeaderLost
                    };
                    self.agent.handle(self.clock.now(), input);
                    if is_last {
                        return self.role = Role::Dismissed;
                    }
                }
            }
            _ => {}
        }
    }

    fn collect(&mut self, outcome: Outcome) {
        match (outcome, &mut self.role) {
            (Outcome::ForLeader(input), Role::Leader(head)) => {
                head.machine.handle(self.clock.now(), input)
            }
            (Outcome::Dialled(stream), Role::Dialling(waiting)) => {
                let link = stream.and_then(|stream| {
                    let ready =
                        stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true));
                    ready
                        .and_then(|()| {
                            Link::new(
                                TcpStream::from_std(stream),
                                self.poll.registry(),
                                Source::Leader,
                                control::MAX_LINE_BYTES,
                            )
                        })
                        .or_failed("lost the leader")
                });
                match link {
                    Ok(mut link) => {
                        // The leader listens to nothing before the introduction.
                        waiting.sort_by_key(|report| !matches!(report, Report::Join { .. }));
                        waiting.iter().for_each(|report| link.send(report));
                        self.role = Role::Follower(link);
                        self.tell_agent(agent::Input::LeaderFound);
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
        if let Role::Leader(head) = &mut self.role {
            if self.clock.take_gap() {
                head.machine.handle(now, leader::Input::Woke);
            }
            head.machine.advance(now);
        }
        if self.done_by.take_if(|by| now >= *by || self.output.is_idle()).is_some() {
            self.report(Report::Done);
        }
        loop {
            if let Some(action) = self.agent.actions.pop_front() {
                self.perform(action);
                continue;
            }
            let Role::Leader(head) = &mut self.role else { return };
            if let Some(order) = head.orders.pop_front() {
                self.tell_agent(agent::Input::Order(order));
            } else if let Some(action) = head.machine.actions.pop_front() {
                head.perform(self.clock.now(), action, &mut self.output, &self.wakeups);
            } else {
                return;
            }
        }
    }

    fn report(&mut self, report: Report) {
        match &mut self.role {
            Role::Leader(head) => {
                head.machine.handle(self.clock.now(), leader::Input::Report(0, report))
            }
            Role::Dialling(waiting) => waiting.push(report),
            Role::Follower(link) => link.send(&report),
            Role::Dismissed => {}
        }
    }

    fn perform(&mut self, action: agent::Action) {
        match action {
            agent::Action::Report(Report::Done) if matches!(self.role, Role::Follower(_)) => {
                self.done_by = Some(self.clock.now() + DONE_PATIENCE)
            }
            agent::Action::Report(report) => self.report(report),
            agent::Action::Spawn(start) => {
                let setting = Setting {
                    program: &self.launch.program,
                    start: &start,
                    run_dir: self.run_dir,
                    placement: self.placement,
                    private: &self.private,
                    max_restarts: self.launch.options.max_restarts,
                    notice: self.launch.options.notice_signal,
                };
                match Workers::spawn(&setting, &self.launch.routing, self.poll.registry()) {
                    Ok(workers) => self.workers = workers,
                    Err(why) => {
                        self.tell_agent(agent::Input::NotSpawned(format!("its keeper: {why}")))
                    }
                }
            }
            agent::Action::Worker(index, deed) => self.workers.perform(index, deed),
            agent::Action::Warn(text) => self.output.warn(&text),
            agent::Action::Exit(code, error) => self.exit(code, error),
        }
    }

    fn exit(&mut self, code: u8, error: Option<Error>) {
        let error = error.map(|error| error.note(format_args!("(on {})", self.placement.host())));
        self.conclusion.get_or_insert(Conclusion { code, error, ..Conclusion::FINISHED });
    }

    /// For a directory that the same command would not find again.
    fn point_to_files(&mut self, conclusion: &Conclusion) {
        let is_at_risk = match self.launch.home {
            Home::Lasting(_) => false,
            Home::OfJob(_) => ![events::Outcome::Finished, events::Outcome::Requeued]
                .contains(&conclusion.outcome),
            Home::Temporary => true,
        };
        if is_at_risk && self.placement.agent() == 0 && self.run_dir.has_files_from_workers() {
            self.output.say(&format!(
                "the workers left files; to go on with them, pass --run-dir {}",
                self.run_dir
            ));
        } else if self.launch.home == Home::Temporary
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
        let is_hurry = |signal| signal == Signal::INT || (is_finished && signal == Signal::TERM);
        let is_interrupted = || {
            self.signals.take().is_some_and(is_hurry)
                || (!is_finished && start.elapsed() > LAST_WORDS_PATIENCE)
        };
        self.output.clear_bars();
        self.output.flush(READER_PATIENCE, is_interrupted);
        if conclusion.error.is_some()
            && matches!(&self.role, Role::Leader(head) if !head.door.is_deserted())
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
        self.output.flush(LAST_WORDS_PATIENCE, || start.elapsed() > LAST_WORDS_PATIENCE);
        match &mut self.role {
            Role::Leader(head) => head.door.dismiss(&mut self.poll, FAREWELL_PATIENCE),
            Role::Follower(_) if conclusion.error.is_some() => {
                heir::requeue_if_orphaned(self.placement, &self.launch.options, || {
                    self.signals.take().is_some()
                })
            }
            _ => {}
        }
        conclusion.code
    }
}
