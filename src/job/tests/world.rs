//! The real state machines, joined by queues with seeded delays, on a clock that jumps. Workers
//! and Slurm are scripted.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use crate::channel::{Reply, Request};
use crate::cluster::slurm::controller::{Phase, Requeue, Silence, Status, TimeLimit};
use crate::job::agent::{self, Agent, Deed, WorkerEvent};
use crate::job::failure;
use crate::job::layout::{Nproc, Task};
use crate::job::leader::requeue::{Conclusion, Mode, Policy};
use crate::job::leader::{self, Job, Leader, Settings};
use crate::job::protocol::{Order, Report, Start};
use crate::job::signal::Signal;
use crate::record::events::History;

pub const AGENTS: usize = 3;
const WORKERS_EACH: usize = 2;
pub const RANKS: usize = AGENTS * WORKERS_EACH;
pub const LIMIT: Duration = Duration::from_secs(3600);
pub const RUNNING: Status = Status {
    phase: Phase::Running,
    hit_time_limit: false,
    requeues: 0,
    preempted: false,
    time: None,
    may_requeue: true,
    is_batch: true,
};

enum Message {
    Agent(usize, agent::Input),
    Leader(leader::Input),
}

pub struct World {
    random: u64,
    start: Instant,
    now: Instant,
    pending: BTreeMap<(Instant, usize), Message>,
    sent: usize,
    /// For each connection, when its last message arrives: none overtakes another.
    last_arrival: HashMap<(&'static str, usize), Instant>,
    leader: Leader,
    agents: Vec<Agent>,
    steps: [u64; RANKS],
    has_exited: [bool; RANKS],

    pub slurm: Result<Status, Silence>,
    pub end: Duration,
    pub total_steps: u64,
    pub save_time: Duration,
    pub saves_in_background: bool,

    /// For each rank, the steps that it saved.
    pub saves: [Vec<u64>; RANKS],
    /// For each requeue: when, and whether any worker was alive.
    pub requeues: Vec<(Duration, bool)>,
    pub conclusion: Option<Conclusion>,
}

impl World {
    pub fn new(seed: u64, adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings {
            nodes: (0..AGENTS).map(|node| format!("n{node}")).collect(),
            agent_nodes: (0..AGENTS).collect(),
            nproc: Nproc::Count(WORKERS_EACH),
            lead: None,
            checkpoint_every: Duration::from_secs(600),
            exit_timeout: Duration::from_secs(1800),
            policy: Policy { mode: Mode::Auto, max_requeues: None },
            expects_channel: true,
            notice: Signal::USR1,
            job: Some(Job { id: "1".into(), requeues: 0, time: None }),
            history: History::default(),
        };
        adjust(&mut settings);
        let start = Instant::now();
        let mut world = Self {
            random: seed,
            start,
            now: start,
            pending: BTreeMap::new(),
            sent: 0,
            last_arrival: HashMap::new(),
            leader: Leader::new(start, settings),
            agents: (0..AGENTS).map(|_| Agent::new(Signal::USR1, true)).collect(),
            steps: [0; RANKS],
            has_exited: [false; RANKS],
            slurm: Ok(RUNNING),
            end: LIMIT,
            total_steps: u64::MAX,
            save_time: Duration::from_secs(1),
            saves_in_background: false,
            saves: Default::default(),
            requeues: Vec::new(),
            conclusion: None,
        };
        (0..AGENTS)
            .for_each(|agent| world.report(agent, Report::Join { agent, task: Task::default() }));
        world
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        longest.mul_f64((self.random >> 40) as f64 / f64::from(1 << 24))
    }

    pub fn last_steps(&self) -> [u64; RANKS] {
        self.steps
    }

    fn send(&mut self, connection: (&'static str, usize), after: Duration, message: Message) {
        let earliest = self.now + after + self.up_to(Duration::from_millis(300));
        let arrival = self
            .last_arrival
            .entry(connection)
            .and_modify(|last| *last = earliest.max(*last))
            .or_insert(earliest);
        self.sent += 1;
        self.pending.insert((*arrival, self.sent), message);
    }

    fn report(&mut self, agent: usize, report: Report) {
        self.send(
            ("up", agent),
            Duration::ZERO,
            Message::Leader(leader::Input::Report(agent, report)),
        );
    }

    fn order(&mut self, agent: usize, order: Order) {
        self.send(
            ("down", agent),
            Duration::ZERO,
            Message::Agent(agent, agent::Input::Order(order)),
        );
    }

    fn event(&mut self, rank: usize, after: Duration, event: WorkerEvent) {
        self.send(
            ("worker", rank),
            after,
            Message::Agent(rank / WORKERS_EACH, agent::Input::Worker(rank % WORKERS_EACH, event)),
        );
    }

    pub fn signal(&mut self, agent: usize, signal: Signal) {
        self.send(
            ("signal", agent),
            Duration::ZERO,
            Message::Agent(agent, agent::Input::Signal(signal)),
        );
    }

    pub fn signal_all(&mut self, signal: Signal) {
        (0..AGENTS).for_each(|agent| self.signal(agent, signal));
    }

    pub fn exit(&mut self, rank: usize, status: failure::Status) {
        if !std::mem::replace(&mut self.has_exited[rank], true) {
            self.event(
                rank,
                Duration::ZERO,
                WorkerEvent::Exited { exit: status.into(), last_stderr: Vec::new() },
            );
            self.event(rank, Duration::ZERO, WorkerEvent::Gone);
        }
    }

    /// Ranks run at their own pace, with no collective to keep them together.
    fn step(&mut self, rank: usize) {
        if self.steps[rank] == self.total_steps {
            return self.exit(rank, failure::Status::Code(0));
        }
        self.steps[rank] += 1;
        let takes = self.up_to(Duration::from_secs(1));
        self.event(rank, takes, WorkerEvent::Request(Request::Step { step: self.steps[rank] }));
    }

    fn work(&mut self, rank: usize, deed: Deed) {
        let step = self.steps[rank];
        match deed {
            _ if self.has_exited[rank] => {}
            Deed::Reply(Reply::Continue) => self.step(rank),
            Deed::Reply(Reply::Stop) if self.saves[rank].last() == Some(&step) => {
                self.exit(rank, failure::Status::Code(0))
            }
            Deed::Reply(reply) => {
                let background = reply == Reply::Save && self.saves_in_background;
                self.saves[rank].push(step);
                self.event(
                    rank,
                    self.save_time,
                    WorkerEvent::Request(Request::Saved { step, background }),
                );
                if background {
                    self.step(rank);
                }
            }
            Deed::CloseChannel => self.exit(rank, failure::Status::Code(1)),
            _ => {}
        }
    }

    fn lead(&mut self, action: leader::Action) {
        match action {
            leader::Action::Start(seats) => {
                for (agent, seats) in seats.into_iter().enumerate() {
                    self.order(
                        agent,
                        Order::Start(Start {
                            workers_per_node: vec![WORKERS_EACH; AGENTS],
                            leader_address: std::net::Ipv4Addr::LOCALHOST.into(),
                            seats,
                            master_addr: String::new(),
                            master_port: 1,
                            run: 1,
                        }),
                    );
                }
            }
            leader::Action::Broadcast(order) => {
                (0..AGENTS).for_each(|agent| self.order(agent, order.clone()))
            }
            leader::Action::AskSlurm => {
                let time = Some(TimeLimit {
                    whole: self.end,
                    left: self.end.saturating_sub(self.now - self.start),
                });
                let answer = self.slurm.clone().map(|status| Status { time, ..status });
                self.send(
                    ("squeue", 0),
                    Duration::ZERO,
                    Message::Leader(leader::Input::Status(answer)),
                );
            }
            leader::Action::Requeue(_) => {
                self.requeues.push((self.now - self.start, self.has_exited.contains(&false)));
                let result =
                    if self.slurm.as_ref().is_ok_and(|status| status.phase != Phase::Running) {
                        Requeue::TooLate
                    } else {
                        Requeue::Done
                    };
                self.send(
                    ("scontrol", 0),
                    Duration::ZERO,
                    Message::Leader(leader::Input::Requeued(result)),
                );
            }
            leader::Action::End(conclusion, _) => {
                assert!(self.conclusion.replace(conclusion).is_none())
            }
            _ => {}
        }
    }

    fn act(&mut self, agent: usize, action: agent::Action) {
        match action {
            agent::Action::Report(report) => self.report(agent, report),
            agent::Action::Worker(worker, deed) => self.work(agent * WORKERS_EACH + worker, deed),
            agent::Action::Spawn(start) => {
                for rank in start.seats.iter().map(|seat| seat.rank as usize) {
                    self.event(
                        rank,
                        Duration::ZERO,
                        WorkerEvent::Request(Request::Begin {
                            step: 0,
                            total: Some(self.total_steps),
                        }),
                    );
                    self.step(rank);
                }
            }
            other => panic!("{other:?}"),
        }
    }

    /// Runs for that long, or until the job ends.
    pub fn run(&mut self, duration: Duration) -> &mut Self {
        let until = self.now + duration;
        while self.conclusion.is_none() && self.now < until {
            let timers = self
                .agents
                .iter()
                .map(Agent::deadline)
                .chain([self.leader.deadline(), self.pending.keys().next().map(|key| key.0)]);
            self.now = timers.flatten().fold(until, Instant::min).max(self.now);
            match self
                .pending
                .first_entry()
                .filter(|first| first.key().0 <= self.now)
                .map(|first| first.remove())
            {
                Some(Message::Agent(agent, input)) => self.agents[agent].handle(self.now, input),
                Some(Message::Leader(input)) => self.leader.handle(self.now, input),
                None => {
                    self.leader.advance(self.now);
                    self.agents.iter_mut().for_each(|agent| agent.advance(self.now));
                    let mut deadlines = self
                        .agents
                        .iter()
                        .map(Agent::deadline)
                        .chain([self.leader.deadline()])
                        .flatten();
                    assert!(
                        deadlines.all(|deadline| deadline > self.now),
                        "a timer that never clears would spin the loop"
                    );
                }
            }
            std::mem::take(&mut self.leader.actions)
                .into_iter()
                .for_each(|action| self.lead(action));
            for agent in 0..AGENTS {
                std::mem::take(&mut self.agents[agent].actions)
                    .into_iter()
                    .for_each(|action| self.act(agent, action));
            }
        }
        self
    }

    /// The exit code and the number of requeues.
    pub fn finish(&mut self) -> (u8, usize) {
        self.run(2 * LIMIT);
        (self.conclusion.as_ref().expect("the job never ended").code, self.requeues.len())
    }
}
