//! The leader's I/O: the run directory, the followers, and Slurm's commands.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::{Instant, SystemTime};

use mio::Registry;

use super::control::Rendezvous;
use super::control::door::Door;
use super::output::Output;
use super::output::progress::Progress;
use super::process::program::Flavour;
use super::tenancy::Tenancy;
use super::wakeups::{Outcome, Wakeups};
use super::{Home, Launch, any_address_like};
use crate::cluster::Placement;
use crate::cluster::slurm::controller::{self, Requeue, Silence, TimeLimit};
use crate::error::{Context, Result};
use crate::job::layout::Seat;
use crate::job::leader::requeue::Conclusion;
use crate::job::leader::{self, Action, Input, Leader, Settings};
use crate::job::protocol::{Order, Start};
use crate::record::events::{Event, Steps};
use crate::record::{RunDir, metrics, tensorboard};

pub struct Head<'a> {
    placement: &'a Placement,
    launch: &'a Launch,
    run_dir: &'a RunDir,
    pub machine: Leader,
    pub door: Door,
    /// Absent if the directory was refused, and then nothing is written to it.
    tenancy: Option<Tenancy>,
    progress: Progress,
    board: tensorboard::Writer,
    /// For the agent in this process.
    pub orders: VecDeque<Order>,
    pub conclusion: Option<Conclusion>,
}

impl<'a> Head<'a> {
    pub fn open(
        placement: &'a Placement,
        launch: &'a Launch,
        run_dir: &'a RunDir,
        rendezvous: &Rendezvous,
        registry: &Registry,
        output: &mut Output,
    ) -> Result<Self> {
        let (options, job) = (&launch.options, placement.job.as_ref());
        let claimed = Tenancy::begin(placement, launch, run_dir);
        let settings = Settings {
            nodes: placement.nodes.clone(),
            agent_nodes: placement.agent_nodes().collect(),
            nproc: options.nproc,
            lead: options.lead,
            checkpoint_every: options.checkpoint_every,
            exit_timeout: options.exit_timeout,
            policy: options.policy,
            notice: options.notice_signal,
            expects_channel: launch.program.flavour == Flavour::Trainer,
            job: job.map(|job| leader::Job {
                id: job.exact_id(),
                requeues: job.requeues,
                time: job
                    .start_and_end
                    .and_then(|(start, end)| TimeLimit::between(start, end, SystemTime::now())),
            }),
            history: claimed.as_ref().map(|tenancy| tenancy.history).unwrap_or_default(),
        };
        let mut head = Self {
            placement,
            launch,
            run_dir,
            door: Door::open(rendezvous, run_dir, settings.agent_nodes.len(), registry)?,
            machine: Leader::new(Instant::now(), settings),
            tenancy: None,
            progress: Progress::default(),
            board: tensorboard::Writer::new(
                claimed.as_ref().map_or(0, |tenancy| tenancy.claim.run),
            ),
            orders: VecDeque::new(),
            conclusion: None,
        };
        match claimed {
            Ok(tenancy) => {
                output.keep_messages_in(&run_dir.logs(tenancy.claim.run).join("ddpl.log"));
                head.tenancy = Some(tenancy);
                let (version, nodes) = (env!("CARGO_PKG_VERSION").into(), placement.nodes.clone());
                head.record(
                    Event::RunStarted {
                        version,
                        job: job.map(|job| job.exact_id()),
                        requeues: job.map_or(0, |job| job.requeues),
                        nodes,
                    },
                    output,
                );
                placement
                    .warnings
                    .iter()
                    .chain(&launch.warnings)
                    .for_each(|warning| output.warn(warning));
            }
            // The followers must hear of it, so it goes the way of any other failure.
            Err(error) => head.machine.handle(Instant::now(), Input::Refuse(error)),
        }
        Ok(head)
    }

    pub fn perform(&mut self, action: Action, output: &mut Output, wakeups: &Wakeups) {
        match action {
            Action::Start(seats) => {
                if let Err(error) = self.start(seats, output) {
                    self.machine.handle(Instant::now(), Input::NotStarted(error));
                }
            }
            Action::Tell(agent, order) => self.tell(agent, order),
            Action::Broadcast(order) => {
                self.door.broadcast(&order);
                self.orders.push_back(order);
            }
            Action::AskSlurm => self.call_slurm(
                wakeups,
                |id| Input::Status(controller::status(id)),
                |why| Input::Status(Err(Silence::Failed(why))),
            ),
            Action::Requeue(requeues) => {
                self.call_slurm(
                    wakeups,
                    move |id| Input::Requeued(controller::requeue(id, requeues)),
                    |why| Input::Requeued(Requeue::Refused(why)),
                );
            }
            Action::Record(event) => self.record(event, output),
            Action::Say(text) => output.say(&text),
            Action::Warn(text) => output.warn(&text),
            Action::Began { step, total } => {
                if let Some(tenancy) = &mut self.tenancy
                    && std::mem::take(&mut tenancy.owes_experiment)
                {
                    let (experiment, run_dir) =
                        (self.launch.experiment.clone(), self.run_dir.clone());
                    output.then(move || experiment.record(&run_dir, true));
                }
                self.progress.set_total(total);
                self.rewind_metrics(step.saturating_add(1), output);
            }
            Action::Stepped(step) => {
                self.rewind_metrics(step, output);
                self.progress.step(Instant::now(), step, output);
            }
            Action::Log { step, values } => {
                self.progress.note(&values);
                output.append(self.run_dir.metrics().into(), metrics::line(step, &values));
                let bytes = self.board.scalars(step, &values);
                self.chart(bytes, output);
            }
            Action::End(conclusion, steps) => self.end(conclusion, steps, output),
        }
    }

    fn tell(&mut self, agent: usize, order: Order) {
        if agent == 0 { self.orders.push_back(order) } else { self.door.tell(agent, &order) }
    }

    fn record(&self, event: Event, output: &mut Output) {
        if let Some(Tenancy { claim, .. }) = &self.tenancy {
            output.append(self.run_dir.events().into(), event.into_line(claim.run));
        }
    }

    fn chart(&self, bytes: Vec<u8>, output: &mut Output) {
        if !bytes.is_empty() {
            output.append_binary(
                self.run_dir.tensorboard().join(&self.board.file_name).into(),
                bytes,
            );
        }
    }

    fn call_slurm(
        &mut self,
        wakeups: &Wakeups,
        call: impl FnOnce(&str) -> Input + Send + 'static,
        failed: fn(String) -> Input,
    ) {
        let Some(job) = self.placement.job.clone() else { return };
        if let Err(why) = wakeups.spawn(move || Outcome::ForLeader(call(&job.exact_id()))) {
            self.machine.handle(Instant::now(), failed(format!("cannot start a thread: {why}")));
        }
    }

    fn start(&mut self, seats: Vec<Vec<Seat>>, output: &mut Output) -> Result<()> {
        let meeting = &self.launch.options.meeting;
        let first_remote = self.placement.agent_nodes().position(|node| node > 0);
        let address = first_remote
            .and_then(|agent| self.door.address_used_by(agent))
            .unwrap_or(Ipv4Addr::LOCALHOST.into());
        let given = meeting.master_addr.as_ref().or(meeting.local_addr.as_ref());
        let master_addr = given.cloned().unwrap_or_else(|| address.to_string());
        let master_port = meeting.master_port.map_or_else(|| free_port(address), Ok)?;
        let (run, world_size) = (
            self.tenancy.as_ref().map_or(0, |tenancy| tenancy.claim.run),
            seats.iter().map(Vec::len).sum::<usize>() as u32,
        );
        if self.launch.home != Home::Temporary {
            output.say(&format!(
                "starting {world_size} worker(s) on {} node(s), in {} (run {run})",
                self.placement.nodes.len(),
                self.run_dir
            ));
        }
        self.record(
            Event::WorkersStarted { world_size, master_addr: master_addr.clone(), master_port },
            output,
        );
        let mut workers_per_node = vec![0; self.placement.nodes.len()];
        self.placement
            .agent_nodes()
            .zip(&seats)
            .for_each(|(node, seats)| workers_per_node[node] += seats.len());
        for (agent, seats) in seats.into_iter().enumerate() {
            self.tell(
                agent,
                Order::Start(Start {
                    seats,
                    workers_per_node: workers_per_node.clone(),
                    leader_address: address,
                    master_addr: master_addr.clone(),
                    master_port,
                    run,
                }),
            );
        }
        Ok(())
    }

    fn rewind_metrics(&mut self, first_step: u64, output: &mut Output) {
        if let Some(earlier_bytes) =
            self.tenancy.as_mut().and_then(|tenancy| tenancy.earlier_metrics.take())
        {
            let bytes = self.board.rewind(first_step, earlier_bytes > 0);
            self.chart(bytes, output);
            let path = self.run_dir.metrics();
            output.then(move || metrics::rewind(&path, earlier_bytes, first_step));
        }
    }

    fn end(&mut self, conclusion: Conclusion, steps: Option<Steps>, output: &mut Output) {
        if let Some(error) = &conclusion.error {
            self.record(Event::Failed { message: error.text.clone() }, output);
        }
        self.record(
            Event::RunEnded { outcome: conclusion.outcome, exit_code: conclusion.code, steps },
            output,
        );
        if let Some(Tenancy { claim, .. }) = self.tenancy.take() {
            output.then(claim.into_release());
        }
        self.door.close();
        self.conclusion = Some(conclusion);
    }
}

/// PyTorch's store listens on every address, so the port must be free on all of them.
fn free_port(address: IpAddr) -> Result<u16> {
    TcpListener::bind((any_address_like(address), 0))
        .and_then(|listener| listener.local_addr())
        .map(|bound| bound.port())
        .or_failed("cannot find a free port for the workers")
}
