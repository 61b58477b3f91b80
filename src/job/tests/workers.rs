//! Scripted workers. They run at their own pace, with no collective to keep them together.
//! Those without the channel save and exit on the notice.

use std::time::Duration;

use ddpl_shared::channel::memory::MemoryRequest;
use ddpl_shared::channel::{Reply, Request};
use ddpl_shared::system::procfs::SignalSet;

use super::network::{Message, Route, WorkerTimer};
use super::world::{ScriptedWorker, World};
use crate::job::agent::{self, Observation, WorkerCommand, WorkerEvent, WorkerExit};
use crate::job::failure::{Symptom, WorkerStatus};
use crate::job::protocol::{ProcessState, StartOrder};
use crate::job::signal::Signal;

impl World {
    pub fn spawn(&mut self, agent: usize, start: &StartOrder) {
        for (index, assignment) in start.assignments.iter().enumerate() {
            let step = self.load(agent, index, start.copy);
            self.workers.push(ScriptedWorker {
                agent,
                index,
                rank: assignment.rank,
                attempt: start.attempt(),
                step,
                asked: Vec::new(),
                written: Vec::new(),
                is_alive: true,
                has_notice: false,
                frozen: None,
            });
            let (worker, total) = (self.workers.len() - 1, Some(self.total_steps));
            if self.options.expects_channel {
                self.ask(worker, Request::Begin { step, total });
            }
            if self.memory.is_used {
                self.ask(worker, Request::Memory(MemoryRequest::Open));
            }
            self.begin_step(worker);
        }
    }

    /// The latest worker with that rank.
    pub fn of_rank(&self, rank: u32) -> usize {
        self.workers.iter().rposition(|worker| worker.rank == rank).unwrap()
    }

    fn event(&mut self, worker: usize, event: WorkerEvent) {
        let ScriptedWorker { agent, index, .. } = self.workers[worker];
        let message = Message::Agent(agent, agent::AgentInput::Worker(index, event));
        self.network.send(Route::Worker(worker), message);
    }

    pub fn ask(&mut self, worker: usize, request: Request) {
        self.event(worker, WorkerEvent::Request(request));
    }

    pub fn exit(&mut self, worker: usize, status: WorkerStatus) {
        self.exit_with(worker, status, Symptom::default());
    }

    pub fn exit_with(&mut self, worker: usize, status: WorkerStatus, symptom: Symptom) {
        if self.workers[worker].is_alive
            && self.workers[worker].frozen != Some(ProcessState::InKernel)
        {
            self.workers[worker].is_alive = false;
            self.event(worker, WorkerEvent::Exited(WorkerExit { symptom, ..status.into() }));
            self.event(worker, WorkerEvent::Gone);
        }
    }

    pub fn freeze(&mut self, worker: usize, state: ProcessState) {
        if self.workers[worker].is_alive && self.workers[worker].frozen.is_none() {
            self.workers[worker].frozen = Some(state);
            if state == ProcessState::Stopped {
                self.event(worker, WorkerEvent::Observed(Observation::Paused(true)));
            }
        }
    }

    fn begin_step(&mut self, worker: usize) {
        if self.workers[worker].step == self.total_steps {
            return self.exit(worker, WorkerStatus::Code(0));
        }
        let mut takes = self.network.up_to(Duration::from_secs(1));
        if self.workers[worker].step % 100 == 99 {
            takes += self.evaluation_time;
        }
        self.network.after(takes, Message::Worker(worker, WorkerTimer::FinishStep));
    }

    pub fn fire_timer(&mut self, worker: usize, timer: WorkerTimer) {
        let own = &mut self.workers[worker];
        match timer {
            _ if !own.is_alive || own.frozen.is_some() => {}
            WorkerTimer::FinishStep => {
                own.step += 1;
                let step = own.step;
                match (self.options.expects_channel, own.has_notice) {
                    (true, _) => {
                        let loss = (self.loss)(step).filter(|_| own.rank == 0);
                        if let Some(loss) = loss.filter(|_| self.options.keep.best.is_some()) {
                            let values = [("loss".into(), loss.into())].into_iter().collect();
                            self.ask(worker, Request::Log { step, values });
                        }
                        self.ask(worker, Request::Step { step })
                    }
                    (false, true) => {
                        let timer = WorkerTimer::FinishSave { step, background: false };
                        self.network.after(self.save_time, Message::Worker(worker, timer));
                    }
                    (false, false) => self.begin_step(worker),
                }
            }
            WorkerTimer::FillSlot { slot } => self.finish_copy(worker, slot),
            WorkerTimer::FinishSave { .. } if own.has_notice => {
                self.exit(worker, WorkerStatus::Code(0))
            }
            WorkerTimer::FinishSave { step, background } => {
                let error = (self.is_disk_full && own.rank == 0).then(|| "the disk is full".into());
                own.written.extend(error.is_none().then_some(step));
                self.ask(worker, Request::Saved { step, background, error });
            }
        }
    }

    pub fn work(&mut self, agent: usize, index: usize, command: WorkerCommand) {
        let is_meant = |worker: &ScriptedWorker| (worker.agent, worker.index) == (agent, index);
        let worker = self.workers.iter().rposition(is_meant).unwrap();
        let ScriptedWorker { step, is_alive, frozen, ref mut asked, .. } = self.workers[worker];
        match command {
            _ if !is_alive => {}
            WorkerCommand::Kill => self.exit(worker, WorkerStatus::Signal(Signal::KILL)),
            WorkerCommand::Inspect => {
                let seen =
                    Observation::Snapshot(frozen.unwrap_or(ProcessState::Ordinary), Vec::new());
                self.event(worker, WorkerEvent::Observed(seen));
            }
            WorkerCommand::Probe => {
                let caught = SignalSet(1 << (self.options.notice.0 - 1));
                self.event(worker, WorkerEvent::Observed(Observation::Catches(caught)));
            }
            _ if frozen.is_some() => {}
            WorkerCommand::Signal(signal) if signal == self.options.notice => {
                self.workers[worker].has_notice = true
            }
            WorkerCommand::Reply(Reply::Continue) => self.begin_step(worker),
            WorkerCommand::Reply(Reply::Stop) if asked.last() == Some(&step) => {
                self.exit(worker, WorkerStatus::Code(0))
            }
            WorkerCommand::Reply(Reply::Memory(reply)) => self.hear_of_memory(worker, reply),
            WorkerCommand::Reply(_) if self.memory.is_used => {
                asked.push(step);
                self.ask_for_slot(worker);
            }
            WorkerCommand::Reply(reply) => {
                asked.push(step);
                let background = reply == Reply::Save && self.saves_in_background;
                let timer = WorkerTimer::FinishSave { step, background };
                self.network.after(self.save_time, Message::Worker(worker, timer));
                if background {
                    self.begin_step(worker);
                }
            }
            WorkerCommand::CloseChannel if !self.waits_for_kill => {
                self.exit(worker, WorkerStatus::Code(1))
            }
            _ => {}
        }
    }
}
