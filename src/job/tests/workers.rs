//! Scripted workers. They run at their own pace, with no collective to keep them together.

use std::time::Duration;

use super::network::{Message, Route};
use super::world::World;
use crate::channel::{Reply, Request};
use crate::job::agent::{self, Deed, Sign, WorkerEvent};
use crate::job::failure::Status;
use crate::job::protocol::{Posture, Start};
use crate::job::signal::Signal;

pub enum Chore {
    FinishStep,
    FinishSave { step: u64, background: bool },
}

pub struct Worker {
    pub agent: usize,
    index: usize,
    pub rank: u32,
    pub attempt: u32,
    pub step: u64,
    /// The steps that it was told to save, and those that it has written.
    pub asked: Vec<u64>,
    pub written: Vec<u64>,
    pub is_alive: bool,
    /// It does nothing more. In the kernel it does not even die.
    pub frozen: Option<Posture>,
}

impl World {
    pub fn spawn(&mut self, agent: usize, start: &Start) {
        for (index, seat) in start.seats.iter().enumerate() {
            self.workers.push(Worker {
                agent,
                index,
                rank: seat.rank,
                attempt: start.attempt,
                step: self.checkpoint,
                asked: Vec::new(),
                written: Vec::new(),
                is_alive: true,
                frozen: None,
            });
            let (worker, total) = (self.workers.len() - 1, Some(self.total_steps));
            self.ask(worker, Request::Begin { step: self.checkpoint, total });
            self.begin_step(worker);
        }
    }

    /// The latest worker with that rank.
    pub fn of_rank(&self, rank: u32) -> usize {
        self.workers.iter().rposition(|worker| worker.rank == rank).unwrap()
    }

    fn event(&mut self, worker: usize, event: WorkerEvent) {
        let Worker { agent, index, .. } = self.workers[worker];
        let message = Message::Agent(agent, agent::Input::Worker(index, event));
        self.network.send(Route::Worker(worker), message);
    }

    pub fn ask(&mut self, worker: usize, request: Request) {
        self.event(worker, WorkerEvent::Request(request));
    }

    pub fn exit(&mut self, worker: usize, status: Status) {
        if self.workers[worker].is_alive && self.workers[worker].frozen != Some(Posture::InKernel) {
            self.workers[worker].is_alive = false;
            self.event(
                worker,
                WorkerEvent::Exited { exit: status.into(), last_stderr: Vec::new() },
            );
            self.event(worker, WorkerEvent::Gone);
        }
    }

    pub fn freeze(&mut self, worker: usize, posture: Posture) {
        if self.workers[worker].is_alive && self.workers[worker].frozen.is_none() {
            self.workers[worker].frozen = Some(posture);
            if posture == Posture::Stopped {
                self.event(worker, WorkerEvent::Sign(Sign::Paused(true)));
            }
        }
    }

    fn begin_step(&mut self, worker: usize) {
        if self.workers[worker].step == self.total_steps {
            return self.exit(worker, Status::Code(0));
        }
        let takes = self.network.up_to(Duration::from_secs(1));
        self.network.after(takes, Message::Worker(worker, Chore::FinishStep));
    }

    pub fn finish_chore(&mut self, worker: usize, chore: Chore) {
        let own = &mut self.workers[worker];
        match chore {
            _ if !own.is_alive || own.frozen.is_some() => {}
            Chore::FinishStep => {
                own.step += 1;
                let step = own.step;
                self.ask(worker, Request::Step { step });
            }
            Chore::FinishSave { step, background } => {
                let error = (self.is_disk_full && own.rank == 0).then(|| "the disk is full".into());
                own.written.extend(error.is_none().then_some(step));
                self.ask(worker, Request::Saved { step, background, error });
            }
        }
    }

    pub fn work(&mut self, agent: usize, index: usize, deed: Deed) {
        let is_meant = |worker: &Worker| (worker.agent, worker.index) == (agent, index);
        let worker = self.workers.iter().rposition(is_meant).unwrap();
        let Worker { step, is_alive, frozen, ref mut asked, .. } = self.workers[worker];
        match deed {
            _ if !is_alive => {}
            Deed::Kill => self.exit(worker, Status::Signal(Signal::KILL)),
            Deed::Inspect => {
                let seen = Sign::Seen(frozen.unwrap_or(Posture::Ordinary), Vec::new());
                self.event(worker, WorkerEvent::Sign(seen));
            }
            _ if frozen.is_some() => {}
            Deed::Reply(Reply::Continue) => self.begin_step(worker),
            Deed::Reply(Reply::Stop) if asked.last() == Some(&step) => {
                self.exit(worker, Status::Code(0))
            }
            Deed::Reply(reply) => {
                asked.push(step);
                let background = reply == Reply::Save && self.saves_in_background;
                let chore = Chore::FinishSave { step, background };
                self.network.after(self.save_time, Message::Worker(worker, chore));
                if background {
                    self.begin_step(worker);
                }
            }
            Deed::CloseChannel if !self.waits_for_kill => self.exit(worker, Status::Code(1)),
            _ => {}
        }
    }
}
