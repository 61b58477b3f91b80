//! Answering what workers say on the channel.

use std::time::{Duration, Instant};

use super::{Agent, AgentAction, Worker, WorkerCommand};
use crate::channel::{self, Reply, Request};
use crate::job::protocol::WorkerReport;

const SAVE_REMINDER: Duration = Duration::from_secs(300);

impl Agent {
    /// Without its "saved" there is no further save, and so no stop.
    fn remind_of_save(&mut self, now: Instant, index: usize) {
        let Worker { rank, overdue_since, .. } = &mut self.workers[index];
        let Some(step) = self.saves.unconfirmed_save(index) else { return *overdue_since = None };
        if now >= *overdue_since.get_or_insert(now) + SAVE_REMINDER {
            *overdue_since = Some(now);
            self.actions.push_back(AgentAction::Warn(format!("rank {rank} has still not said that it saved step {step}, and until it does nothing more is saved")));
        }
    }

    /// Fails with the rule that the worker broke.
    pub(super) fn serve(
        &mut self,
        now: Instant,
        index: usize,
        request: Request,
    ) -> Result<(), String> {
        let worker = &mut self.workers[index];
        let rank = worker.rank;
        if matches!(request, Request::Begin { .. } | Request::Step { .. })
            && !std::mem::replace(&mut worker.uses_channel, true)
        {
            self.report(WorkerReport::UsesChannel);
        }
        match request {
            Request::Hello { .. } => self.actions.push_back(AgentAction::Worker(
                index,
                WorkerCommand::Reply(Reply::Welcome { version: channel::VERSION }),
            )),
            Request::Begin { total, .. } => {
                self.saves.set_total(index, total);
                if rank == 0 {
                    self.report(WorkerReport::Request(rank, request));
                }
            }
            Request::Step { step } => {
                self.remind_of_save(now, index);
                let reply = self.saves.step(index, step)?;
                self.reply_to_all(Vec::from_iter(reply.map(|reply| (index, reply))));
                if rank == 0 {
                    self.report(WorkerReport::Request(rank, request));
                }
            }
            Request::Saved { step, background, .. } => {
                self.saves.saved(index, step, !background)?;
                self.report(WorkerReport::Request(rank, request));
            }
            Request::Log { .. }
            | Request::Phase { .. }
            | Request::Put { .. }
            | Request::Get { .. } => self.report(WorkerReport::Request(rank, request)),
            Request::Fail { message, transient } => {
                let worker = &mut self.workers[index];
                (worker.message, worker.is_message_final) = (Some(message), !transient);
            }
        }
        Ok(())
    }
}
