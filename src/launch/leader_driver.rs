//! The leader's I/O: the run directory, the followers, and Slurm's commands.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::{Instant, SystemTime};

use mio::Registry;

use super::background::{BackgroundResult, BackgroundTasks};
use super::control::server::ControlServer;
use super::control::{NO_KEY_WARNING, Rendezvous};
use super::metrics_writer::MetricsWriter;
use super::output::Output;
use super::output::progress::ProgressDisplay;
use super::run_dir_lock::RunDirLock;
use super::{Launch, RunDirLocation, any_address_like};
use crate::cluster::Placement;
use crate::cluster::slurm::controller::{self, RequeueResult, SlurmError, TimeLimit};
use crate::cluster::slurm::hostlist;
use crate::error::{Context, Result};
use crate::job::leader::{
    self, Conclusion, Leader, LeaderAction, LeaderInput, LeaderSettings, StartPlan,
};
use crate::job::protocol::{Order, StartOrder};
use crate::record::events::{RunEvent, Steps};
use crate::record::{RunDir, progress};

pub struct LeaderDriver<'a> {
    placement: &'a Placement,
    launch: &'a Launch,
    run_dir: &'a RunDir,
    pub machine: Leader,
    pub server: ControlServer,
    /// Absent if the directory was refused, and then nothing is written to it.
    lock: Option<RunDirLock>,
    progress: ProgressDisplay,
    metrics_writer: MetricsWriter<'a>,
    steps: Option<Steps>,
    last_port: Option<u16>,
    /// For the agent in this process.
    pub orders: VecDeque<Order>,
    pub conclusion: Option<Conclusion>,
}

impl<'a> LeaderDriver<'a> {
    pub fn open(
        placement: &'a Placement,
        launch: &'a Launch,
        run_dir: &'a RunDir,
        rendezvous: &Rendezvous,
        registry: &Registry,
        output: &mut Output,
    ) -> Result<Self> {
        let job = placement.job.as_ref();
        let claimed = RunDirLock::begin(placement, launch, run_dir);
        let settings = LeaderSettings {
            nodes: placement.nodes.clone(),
            agent_nodes: placement.agent_nodes().collect(),
            options: launch.options.job.clone(),
            job: job.map(|job| leader::JobInfo {
                id: job.exact_id(),
                requeues: job.requeues,
                time: job
                    .start_and_end
                    .and_then(|(start, end)| TimeLimit::between(start, end, SystemTime::now())),
            }),
            history: claimed.as_ref().map(|lock| lock.history).unwrap_or_default(),
        };
        let mut driver = Self {
            placement,
            launch,
            run_dir,
            server: ControlServer::open(rendezvous, run_dir, registry)?,
            machine: Leader::new(Instant::now(), settings),
            lock: None,
            progress: ProgressDisplay::default(),
            metrics_writer: MetricsWriter::new(
                run_dir,
                claimed.as_ref().map_or(0, |lock| lock.claim.run),
            ),
            steps: None,
            last_port: None,
            orders: VecDeque::new(),
            conclusion: None,
        };
        match claimed {
            Ok(lock) => {
                output.keep_messages_in(&run_dir.logs(lock.claim.run).join("ddpl.log"));
                driver.lock = Some(lock);
                let (version, nodes) = (env!("CARGO_PKG_VERSION").into(), placement.nodes.clone());
                driver.record(
                    RunEvent::RunStarted {
                        version,
                        job: job.map(|job| job.exact_id()),
                        requeues: job.map_or(0, |job| job.requeues),
                        nodes,
                    },
                    output,
                );
                placement.warnings.iter().for_each(|warning| output.warn(warning));
                if rendezvous.has_no_key {
                    output.warn(NO_KEY_WARNING);
                }
            }
            // The followers must hear of it, so it goes the way of any other failure.
            Err(error) => driver.machine.handle(Instant::now(), LeaderInput::Refuse(error)),
        }
        Ok(driver)
    }

    pub fn perform(
        &mut self,
        now: Instant,
        action: LeaderAction,
        output: &mut Output,
        background: &BackgroundTasks,
    ) {
        match action {
            LeaderAction::Start(plan) => {
                if let Err(error) = self.start(plan, output) {
                    self.machine.handle(now, LeaderInput::NotStarted(error));
                }
            }
            LeaderAction::HangUp(agent) => self.server.hang_up(agent),
            LeaderAction::Tell(agent, order) => self.tell(agent, order),
            LeaderAction::Broadcast(order) => self.broadcast(order),
            LeaderAction::AskSlurm => self.call_slurm(
                now,
                background,
                |id| LeaderInput::Status(controller::status(id)),
                |why| LeaderInput::Status(Err(SlurmError::Failed(why))),
            ),
            LeaderAction::Requeue(requeues) => {
                self.call_slurm(
                    now,
                    background,
                    move |id| LeaderInput::Requeued(controller::requeue(id, requeues)),
                    |why| LeaderInput::Requeued(RequeueResult::Refused(why)),
                );
            }
            LeaderAction::Record(event) => self.record(event, output),
            LeaderAction::Say(text) => output.say(&text),
            LeaderAction::Warn(text) => output.warn(&text),
            LeaderAction::Began(step, total) => {
                if let Some(lock) = &mut self.lock
                    && std::mem::take(&mut lock.owes_experiment)
                {
                    let (experiment, run_dir) =
                        (self.launch.experiment.clone(), self.run_dir.clone());
                    output.then(move || experiment.record(&run_dir, true));
                }
                self.progress.set_total(total);
                self.work_goes_on_from(step.saturating_add(1), output);
            }
            LeaderAction::Stepped(step) => {
                let steps = self.steps.get_or_insert(Steps { first: step, last: step, count: 0 });
                (steps.last, steps.count) = (step, steps.count + 1);
                self.work_goes_on_from(step, output);
                self.progress.step(now, step, output);
                let (run, (total, steps_per_s)) = (self.run(), self.progress.pace(now, step));
                self.metrics_writer.note_progress(
                    now,
                    progress::Progress { run, step, total, steps_per_s },
                    output,
                );
            }
            LeaderAction::Log(step, values) => {
                self.progress.note(&values);
                self.metrics_writer.log(step, &values, output);
            }
            LeaderAction::End(conclusion) => self.end(conclusion, output),
        }
    }

    fn run(&self) -> u32 {
        self.lock.as_ref().map_or(0, |lock| lock.claim.run)
    }

    fn work_goes_on_from(&mut self, step: u64, output: &mut Output) {
        if self.metrics_writer.work_goes_on_from(step, output) {
            self.record(RunEvent::Working { step }, output);
        }
    }

    fn tell(&mut self, agent: usize, order: Order) {
        if agent == 0 { self.orders.push_back(order) } else { self.server.tell(agent, &order) }
    }

    fn record(&self, event: RunEvent, output: &mut Output) {
        if let Some(RunDirLock { claim, .. }) = &self.lock {
            output.append(self.run_dir.events().into(), event.into_line(claim.run));
        }
    }

    fn call_slurm(
        &mut self,
        now: Instant,
        background: &BackgroundTasks,
        call: impl FnOnce(&str) -> LeaderInput + Send + 'static,
        failed: fn(String) -> LeaderInput,
    ) {
        let Some(job) = self.placement.job.clone() else { return };
        if let Err(why) =
            background.spawn(move || BackgroundResult::ForLeader(call(&job.exact_id())))
        {
            self.machine.handle(now, failed(format!("cannot start a thread: {why}")));
        }
    }

    fn start(&mut self, plan: StartPlan, output: &mut Output) -> Result<()> {
        let StartPlan { generation, assignments, agent_nodes: nodes, lost_nodes } = plan;
        self.close_server(output);
        self.progress.restart();
        self.metrics_writer.workers_start(output);
        let endpoints = &self.launch.options.endpoints;
        let mut remote = (0..nodes.len()).filter(|&agent| nodes[agent] > 0);
        let address = remote
            .find_map(|agent| self.server.address_used_by(agent))
            .unwrap_or(Ipv4Addr::LOCALHOST.into());
        let given = endpoints.master_addr.as_ref().or(endpoints.local_addr.as_ref());
        // Kubeflow, or a user, may tell the first node that the master is itself.
        let is_local = |host: &str| {
            host == "localhost"
                || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
        };
        let given = given.filter(|host| !is_local(host) || address.is_loopback());
        let master_addr = given.cloned().unwrap_or_else(|| address.to_string());
        let master_port =
            endpoints.master_port.map_or_else(|| free_port(address, self.last_port), Ok)?;
        self.last_port = Some(master_port);
        let run = self.run();

        let mut counts = vec![0; nodes.last().map_or(0, |last| last + 1)];
        nodes
            .iter()
            .zip(&assignments)
            .for_each(|(&node, assignments)| counts[node] += assignments.len());
        let mut world_size = 0;
        let ranks = Vec::from_iter(counts.iter().map(|&count| {
            world_size += count as u32;
            world_size - count as u32..world_size
        }));
        lost_nodes.iter().rev().for_each(|&node| _ = counts.remove(node));
        let workers_per_node = hostlist::compress_counts(&counts);
        if self.launch.location != RunDirLocation::Temporary {
            output.say(&format!(
                "starting {world_size} worker(s) on {} node(s), in {} (run {run})",
                counts.len(),
                self.run_dir
            ));
        }
        self.record(
            RunEvent::WorkersStarted { world_size, master_addr: master_addr.clone(), master_port },
            output,
        );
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
            };
            self.tell(agent, Order::Start(start));
        }
        Ok(())
    }

    fn close_server(&mut self, output: &mut Output) {
        for file in self.server.close() {
            output.then(move || file.close());
        }
    }

    fn broadcast(&mut self, order: Order) {
        self.server.broadcast(&order);
        self.orders.push_back(order);
    }

    fn end(&mut self, conclusion: Conclusion, output: &mut Output) {
        self.metrics_writer.write_progress(output);
        if let Some(error) = &conclusion.error {
            self.record(RunEvent::Failed { message: error.text.clone() }, output);
        }
        self.record(
            RunEvent::RunEnded {
                outcome: conclusion.outcome,
                exit_code: conclusion.code,
                steps: self.steps,
            },
            output,
        );
        if let Some(RunDirLock { claim, .. }) = self.lock.take() {
            output.then(claim.into_release());
        }
        self.close_server(output);
        self.broadcast(Order::Ended(conclusion.code));
        self.conclusion = Some(conclusion);
    }
}

/// PyTorch's store listens on every address, so the port must be free on all of them.
fn free_port(address: IpAddr, last: Option<u16>) -> Result<u16> {
    let bind = |port| TcpListener::bind((any_address_like(address), port));
    let _not_again = last.map(bind);
    let bound = bind(0).and_then(|listener| listener.local_addr());
    bound.map(|bound| bound.port()).or_failed("cannot find a free port for the workers")
}
