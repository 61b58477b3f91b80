//! Runs the machines against scripted workers and a scripted Slurm.

use std::time::{Duration, Instant};

use ddpl_shared::run_dir::events::RunEvent;

use super::memory::ScriptedMemory;
use super::network::{Message, Route, SimulatedNetwork};
use super::scenario::Scenario;
use super::slurm::{BatchScript, VERSIONS};
use crate::cluster::slurm::controller::{JobState, JobStatus};
use crate::cluster::slurm::preemption::{PreemptMode, PreemptRules};
use crate::cluster::slurm::submitted::Submitted;
use crate::job::Machine;
use crate::job::agent::{self, Agent};
use crate::job::leader::{self, Conclusion, Leader, LeaderSettings};
use crate::job::options::JobOptions;
use crate::job::protocol::{Order, ProcessState, Report};
use crate::job::signal::Signal;
use crate::job::trace::Traced;
use crate::record::ending::RunEnding;

pub const MINUTE: Duration = Duration::from_secs(60);
pub const LIMIT: Duration = Duration::from_secs(3600);
pub const RUNNING: JobStatus = JobStatus {
    phase: JobState::Running,
    hit_time_limit: false,
    requeues: 0,
    preempted: false,
    rules: None,
    time: None,
    request: None,
    wait: None,
    may_requeue: true,
    is_batch: true,
};
pub const COMPLETING: JobStatus = JobStatus { phase: JobState::Completing, ..RUNNING };

/// Planted between the machines, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    RequeuesTwice,
    RequeuesWithoutIncomplete,
    HoldHidesTheHighestStep,
    LeaseRenewsItself,
    RestartsBeforeWorkersAreGone,
    NeverKills,
    WaitsForScontrolForEver,
    IgnoresSlurmsVersion,
    TrustsSrunsStatus,
    HasOneSlot,
}

pub struct ScriptedWorker {
    pub agent: usize,
    pub index: usize,
    pub rank: u32,
    pub attempt: u32,
    pub step: u64,
    /// The steps that it was told to save, and those that it has written.
    pub asked: Vec<u64>,
    pub written: Vec<u64>,
    pub is_alive: bool,
    pub has_notice: bool,
    /// It does nothing more. In the kernel it does not even die.
    pub frozen: Option<ProcessState>,
}

/// What has happened between Slurm and the job.
#[derive(Default)]
pub struct SlurmHistory {
    pub was_ever_silent: bool,
    pub was_told_of_preemption: bool,
    pub was_leader_killed: bool,
    pub has_dead_node: bool,
    /// Left by `scontrol requeue` in a grace time, on some versions.
    pub has_stale_mark: bool,
    pub is_requeued_on_exit: bool,
    pub script_code: Option<u8>,
}

pub struct World {
    pub network: SimulatedNetwork,
    pub start: Instant,
    pub options: JobOptions,
    pub nodes: usize,
    pub has_job: bool,
    leader: Traced<Leader>,
    /// Until it exits or is killed.
    agents: Vec<Option<Traced<Agent>>>,
    /// Each agent's deadline. Asking all of them at each message would take most of the time.
    timers: Vec<Option<Instant>>,
    is_traced: bool,
    /// All that were ever started.
    pub workers: Vec<ScriptedWorker>,
    pub bug: Option<Bug>,

    pub slurm: JobStatus,
    pub rules: PreemptRules,
    pub script: BatchScript,
    pub earlier_requeues: u32,
    pub is_squeue_silent: bool,
    pub is_controller_down: bool,
    pub cancels_before_scontrol: bool,
    pub is_cancelled: bool,
    pub end: Duration,
    pub submitted: Submitted,
    pub refuses_updates: bool,
    /// When the controller was called.
    pub calls: Vec<Duration>,
    /// The events that a later run of the job would find.
    pub events: Vec<RunEvent>,
    pub total_steps: u64,
    pub save_time: Duration,
    /// What rank 0 logs as `loss` before it reports a step.
    pub loss: fn(u64) -> Option<f64>,
    /// What every hundredth step takes on top, for an evaluation.
    pub evaluation_time: Duration,
    pub saves_in_background: bool,
    pub memory: ScriptedMemory,
    pub is_disk_full: bool,
    pub waits_for_kill: bool,

    /// The signals that the leader has heard of.
    pub heard: Vec<Signal>,
    pub has_attempted: bool,
    pub checkpoint: u64,
    pub marks: Vec<(u64, leader::MarkChange)>,
    /// For each start of the workers: when, and how many.
    pub starts: Vec<(Duration, usize)>,
    /// For each requeue: when, and whether any worker was alive.
    pub requeues: Vec<(Duration, bool)>,
    pub warnings: Vec<String>,
    pub record: RunEnding,
    pub bad_nodes: Vec<String>,
    /// The agents whose nodes fail their check.
    pub unfit: Vec<usize>,
    pub history: SlurmHistory,
    pub conclusion: Option<Conclusion>,
    pub exit_codes: Vec<Option<u8>>,
    pub violations: Vec<&'static str>,
    /// The machines' traces in one order, each line behind its machine's name.
    pub trace: Vec<String>,
}

impl World {
    pub fn new(seed: u64, adjust: impl FnOnce(&mut LeaderSettings)) -> Self {
        let mut scenario = Scenario::default();
        adjust(&mut scenario.settings);
        Self::of(seed, scenario)
    }

    pub fn of(seed: u64, Scenario { settings, tasks, is_traced }: Scenario) -> Self {
        let (start, options) = (Instant::now(), settings.options.clone());
        let earlier_requeues = settings.job.as_ref().map_or(0, |job| job.requeues);
        let mut world = Self {
            network: SimulatedNetwork::new(seed, start),
            start,
            nodes: settings.nodes.len(),
            has_job: settings.job.is_some(),
            leader: Traced::new(start, settings, is_traced),
            agents: tasks
                .iter()
                .map(|_| Some(Traced::new(start, options.clone(), is_traced)))
                .collect(),
            timers: vec![None; tasks.len()],
            is_traced,
            options,
            workers: Vec::new(),
            bug: None,
            slurm: JobStatus { requeues: earlier_requeues, ..RUNNING },
            rules: PreemptRules {
                version: VERSIONS[0],
                preempt_mode: PreemptMode::Requeue,
                is_at_requeue_limit: false,
            },
            script: BatchScript::Nothing,
            earlier_requeues,
            is_squeue_silent: false,
            is_controller_down: false,
            cancels_before_scontrol: false,
            is_cancelled: false,
            end: LIMIT,
            submitted: Submitted::default(),
            refuses_updates: false,
            calls: Vec::new(),
            events: Vec::new(),
            total_steps: u64::MAX,
            evaluation_time: Duration::ZERO,
            loss: |step| {
                step.is_multiple_of(7).then(|| (step * 37 % 101) as f64 - step as f64 / 4.0)
            },
            save_time: Duration::from_secs(1),
            saves_in_background: false,
            memory: ScriptedMemory::default(),
            is_disk_full: false,
            waits_for_kill: false,
            heard: Vec::new(),
            has_attempted: false,
            checkpoint: 0,
            marks: Vec::new(),
            starts: Vec::new(),
            requeues: Vec::new(),
            warnings: Vec::new(),
            record: RunEnding::default(),
            bad_nodes: Vec::new(),
            unfit: (0..tasks.len()).filter(|&task| tasks[task].failed_check.is_some()).collect(),
            history: SlurmHistory::default(),
            conclusion: None,
            exit_codes: vec![None; tasks.len()],
            violations: Vec::new(),
            trace: Vec::new(),
        };
        for (agent, task) in tasks.into_iter().enumerate() {
            if agent > 0 {
                world.deliver(Message::Agent(agent, agent::AgentInput::LeaderFound));
            }
            world.report(agent, Report::Join { agent, task });
        }
        world
    }

    pub fn after_a_minute(seed: u64, adjust: impl FnOnce(&mut LeaderSettings)) -> Self {
        let mut world = Self::new(seed, adjust);
        world.run(MINUTE);
        world
    }

    pub fn elapsed(&self) -> Duration {
        self.network.now - self.start
    }

    pub fn check(&mut self, holds: bool, otherwise: &'static str) {
        self.violations.extend((!holds).then_some(otherwise));
    }

    pub fn report(&mut self, agent: usize, report: Report) {
        self.network
            .send(Route::Up(agent), Message::Leader(leader::LeaderInput::Report(agent, report)));
    }

    pub fn order(&mut self, agent: usize, order: Order) {
        self.network
            .send(Route::Down(agent), Message::Agent(agent, agent::AgentInput::Order(order)));
    }

    pub fn broadcast(&mut self, order: &Order) {
        (0..self.agents.len()).for_each(|agent| self.order(agent, order.clone()));
    }

    pub fn signal(&mut self, agent: usize, signal: Signal) {
        self.network
            .send(Route::Signal(agent), Message::Agent(agent, agent::AgentInput::Signal(signal)));
    }

    pub fn signal_all(&mut self, signal: Signal) {
        (0..self.agents.len()).for_each(|agent| self.signal(agent, signal));
    }

    pub fn cancel(&mut self) {
        (self.slurm.phase, self.is_cancelled) = (JobState::Completing, true);
        self.signal_all(Signal::TERM);
    }

    /// Its workers go with it. Peers see its connections close, unless its node has died.
    pub fn kill_agent(&mut self, agent: usize, is_silent: bool) {
        let own = self.workers.iter_mut().filter(|worker| worker.agent == agent);
        own.for_each(|worker| worker.is_alive = false);
        let is_unasked = self.agents[agent].is_some() && self.exit_codes[agent].is_none();
        self.history.has_dead_node |= is_unasked && is_silent;
        self.history.was_leader_killed |= is_unasked && !is_silent && agent == 0;
        self.timers[agent] = None;
        match self.agents[agent].take() {
            Some(_) if is_silent => {}
            Some(_) if agent == 0 => {
                (1..self.agents.len()).for_each(|follower| self.hang_up(follower))
            }
            Some(_) => self
                .network
                .send(Route::Up(agent), Message::Leader(leader::LeaderInput::Lost(agent))),
            None => {}
        }
    }

    pub fn hang_up(&mut self, agent: usize) {
        self.network.send(Route::Down(agent), Message::Agent(agent, agent::AgentInput::LeaderLost));
    }

    pub fn heal(&mut self) {
        self.network.heal().into_iter().for_each(|message| self.deliver(message));
    }

    pub fn has_leader(&self) -> bool {
        self.agents[0].is_some()
    }

    pub fn is_cut_off(&self, agent: usize) -> bool {
        self.agents[agent].as_ref().is_some_and(|machine| machine.is_cut_off())
    }

    pub fn is_over(&self) -> bool {
        self.agents.iter().all(Option::is_none)
    }

    pub fn deliver(&mut self, message: Message) {
        let now = self.network.now;
        match message {
            Message::Agent(agent, input) => {
                self.step_agent(agent, |machine| machine.handle(now, input))
            }
            Message::Leader(input) if self.has_leader() => {
                if let leader::LeaderInput::Report(agent, Report::Signalled(signal)) = input
                    && self.leader.listens_to(agent)
                    && self.conclusion.is_none()
                {
                    self.heard.push(signal);
                }
                if matches!(input, leader::LeaderInput::Cancel) && self.conclusion.is_none() {
                    self.heard.push(Signal::INT);
                }
                let is_preempted =
                    matches!(&input, leader::LeaderInput::Status(Ok(status)) if status.preempted);
                self.history.was_told_of_preemption |=
                    is_preempted && !self.has_attempted && self.conclusion.is_none();
                self.leader.handle(now, input);
                self.obey_leader();
            }
            Message::Leader(_) => {}
            Message::Worker(worker, timer) => self.fire_timer(worker, timer),
        }
    }

    fn obey_leader(&mut self) {
        self.collect_traces();
        while let Some(action) = self.leader.actions.pop_front() {
            self.lead(action);
        }
    }

    fn step_agent(&mut self, agent: usize, step: impl FnOnce(&mut Traced<Agent>)) {
        let Some(machine) = &mut self.agents[agent] else { return };
        step(machine);
        self.timers[agent] = machine.deadline();
        self.collect_traces();
        while let Some(action) =
            self.agents[agent].as_mut().and_then(|machine| machine.actions.pop_front())
        {
            self.act(agent, action);
        }
    }

    pub fn collect_traces(&mut self) {
        if !self.is_traced {
            return;
        }
        let agents = self.agents.iter_mut().enumerate();
        let agents = agents
            .filter_map(|(agent, machine)| Some((Some(agent), machine.as_mut()?.take_trace())));
        for (agent, lines) in agents.chain([(None, self.leader.take_trace())]) {
            let name = || agent.map_or("leader".into(), |agent| format!("agent {agent}"));
            let lines = str::from_utf8(&lines).unwrap().lines();
            self.trace.extend(lines.map(|line| format!("{}: {line}", name())));
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        let of_leader = self.leader.deadline().filter(|_| self.has_leader());
        self.timers.iter().flatten().copied().chain(of_leader).min()
    }

    /// Runs for that long, or until every agent has exited.
    pub fn run(&mut self, duration: Duration) -> &mut Self {
        let until = self.network.now + duration;
        while !self.is_over() && self.network.now < until {
            let next = [self.next_timer(), self.network.next_arrival()].into_iter().flatten();
            let now = next.fold(until, Instant::min).max(self.network.now);
            self.network.now = now;
            if let Some(message) = self.network.receive() {
                self.deliver(message);
                continue;
            }
            if self.has_leader() {
                self.leader.run_timers(now);
                self.obey_leader();
            }
            for agent in 0..self.agents.len() {
                if self.timers[agent].is_some_and(|at| now >= at) {
                    self.step_agent(agent, |machine| machine.run_timers(now));
                }
            }
            assert!(
                self.next_timer().is_none_or(|at| at > now),
                "a timer that never clears would spin the loop"
            );
        }
        self
    }

    /// Runs to the end, and checks what can only be checked there.
    pub fn play_out(&mut self) {
        let steps = |world: &Self| Vec::from_iter(world.workers.iter().map(|worker| worker.step));
        let mut goes_on = false;
        self.run(self.end + MINUTE);
        let was_down = self.is_controller_down;
        self.is_controller_down &= self.is_over();
        // Where scontrol alone is refused, ddpl cannot tell that from a controller that is down.
        self.is_squeue_silent &= self.slurm.may_requeue;
        while !goes_on && !self.is_over() && self.elapsed() < 3 * LIMIT {
            let before = steps(self);
            // Without a word from Slurm a job knows no limit, and may train for ever. So may it hang,
            // unless hangs are both seen and fatal.
            let may_hang = !(self.options.expects_channel && self.options.is_hang_fatal)
                && self.workers.iter().any(|worker| worker.frozen.is_some() && worker.is_alive);
            let has_stepped = steps(self.run(MINUTE)) != before;
            let knows_no_limit = self.is_squeue_silent || was_down || !self.has_job;
            goes_on = (has_stepped || may_hang) && knows_no_limit && self.heard.is_empty();
        }
        self.check(goes_on || self.is_over(), "the job neither ended nor went on");
        if self.is_over() && self.has_job {
            self.end_batch_script();
        }
        let agree = |one: &ScriptedWorker, other: &ScriptedWorker| {
            one.attempt != other.attempt || one.asked.iter().zip(&other.asked).all(|(a, b)| a == b)
        };
        let all_agree =
            self.workers.iter().all(|one| self.workers.iter().all(|other| agree(one, other)));
        self.check(all_agree, "ranks saved different steps");
    }

    /// The exit code and the number of requeues.
    #[track_caller]
    pub fn finish(&mut self) -> (u8, usize) {
        self.play_out();
        assert_eq!(self.violations, [""; 0]);
        (self.conclusion.as_ref().unwrap().code, self.requeues.len())
    }

    pub fn error(&self) -> String {
        self.conclusion.as_ref().unwrap().error.as_ref().unwrap().text()
    }

    pub fn has_lost_no_step(&self) -> bool {
        let mut last =
            self.workers.iter().filter(|worker| worker.attempt + 1 == self.starts.len() as u32);
        last.all(|worker| worker.step == self.checkpoint)
    }
}
