//! Carries out the machines' actions in the simulated world, and checks at each what must always
//! hold.

use ddpl_shared::run_dir::events::RunEvent;

use super::network::{Message, Route};
use super::world::{Bug, ScriptedWorker, World};
use crate::job::agent::{AgentAction, AgentInput, WorkerCommand};
use crate::job::attempt::Controller;
use crate::job::leader::{LeaderAction, LeaderInput, StartPlan};
use crate::job::protocol::{Order, ProcessState, Report, StartOrder, WorkerOrder, WorkerReport};

impl World {
    pub fn lead(&mut self, action: LeaderAction) {
        if let LeaderAction::Record(event) = &action {
            self.events.push(event.clone());
        }
        match action {
            LeaderAction::Start(StartPlan {
                assignments, generation, lost_nodes, copy, ..
            }) => {
                let is_stopping = !self.heard.is_empty() && !self.starts.is_empty();
                self.check(!is_stopping, "restarted after a stop");
                // One that is stuck in the kernel trains no more, and cannot be known of if it is cut off.
                let is_left = |worker: &ScriptedWorker| {
                    worker.is_alive
                        && (worker.frozen != Some(ProcessState::InKernel) || lost_nodes.is_empty())
                };
                self.check(!self.workers.iter().any(is_left), "two groups were alive");
                let least = self.options.nodes.as_ref().map_or(self.nodes, |nodes| *nodes.start());
                self.check(self.nodes - lost_nodes.len() >= least, "started on too few nodes");
                let spares_unfit = self.unfit.iter().all(|&agent| assignments[agent].is_empty());
                self.check(spares_unfit, "started on a node that failed its check");
                if copy.is_none() {
                    self.memory.kept = 0;
                }
                self.starts.push((self.elapsed(), assignments.iter().map(Vec::len).sum()));
                for (agent, assignments) in assignments.into_iter().enumerate() {
                    let start = StartOrder {
                        assignments,
                        generation,
                        lost_nodes: lost_nodes.clone(),
                        ranks_on_node: Vec::new(),
                        workers_per_node: String::new(),
                        leader_address: std::net::Ipv4Addr::LOCALHOST.into(),
                        master_addr: String::new(),
                        master_port: 1,
                        run: 1,
                        checkpoint: None,
                        copy,
                    };
                    self.order(agent, Order::Start(start));
                }
            }
            LeaderAction::Tell(agent, order) => self.order(agent, order),
            LeaderAction::Broadcast(order) => {
                if let Order::Workers(generation, WorkerOrder::Abort) = order
                    && self.bug == Some(Bug::RestartsBeforeWorkersAreGone)
                {
                    (0..self.exit_codes.len()).for_each(|agent| {
                        self.report(agent, Report::Workers(generation, WorkerReport::Done))
                    });
                }
                self.broadcast(&order);
            }
            LeaderAction::FindCheckpoint => {
                let found = Message::Leader(LeaderInput::FoundCheckpoint(Ok(Default::default())));
                self.network.after(self.save_time, found);
            }
            LeaderAction::ChangeMarks(step, change) => {
                self.marks.push((step, change));
                let takes = self.network.up_to(self.save_time);
                self.network.after(takes, Message::Leader(LeaderInput::Marked(step)));
            }
            LeaderAction::HangUp(agent) => self.hang_up(agent),
            LeaderAction::AskSlurm => {
                let answer = LeaderInput::Status(self.status());
                self.network.send(Route::Squeue, Message::Leader(answer));
            }
            LeaderAction::LookUpSubmission { .. } => {
                let answer = LeaderInput::LookedUp(self.status().map(|_| self.submitted));
                self.network.send(Route::Scontrol, Message::Leader(answer));
            }
            LeaderAction::RequestTime(request) => {
                let answer = LeaderInput::TimeRequested(self.request_time(request));
                self.network.send(Route::Scontrol, Message::Leader(answer));
            }
            LeaderAction::AttemptVerdict(..) if self.bug == Some(Bug::WaitsForScontrolForEver) => {}
            LeaderAction::AttemptVerdict(facts, last_status) => {
                self.has_attempted = true;
                let attempt = LeaderInput::Attempted(self.attempt(facts, last_status));
                self.network.send(Route::Scontrol, Message::Leader(attempt));
                if self.bug == Some(Bug::RequeuesTwice)
                    && self.requeues.iter().any(|&(_, was_working)| was_working)
                {
                    let _ = self.requeue();
                }
            }
            LeaderAction::Record(RunEvent::Saved { step, writing: Some(_), .. }) => {
                self.check(self.memory.published.contains(&step), "a copy was recorded as saved");
                self.checkpoint = step;
            }
            LeaderAction::Record(RunEvent::Saved { step, .. }) => {
                let attempt = self.starts.len() as u32 - 1;
                let mut group = self.workers.iter().filter(|worker| worker.attempt == attempt);
                let is_whole = group.all(|worker| {
                    worker.written.contains(&step) || worker.step == self.total_steps
                });
                self.check(is_whole, "a save was recorded that a rank had not written");
                self.checkpoint = step;
            }
            LeaderAction::Record(RunEvent::BadNode { node, .. }) => {
                self.check(!self.bad_nodes.contains(&node), "a bad node was used again");
                self.bad_nodes.push(node);
            }
            LeaderAction::Record(event) => self.record.hear(&event),
            LeaderAction::Warn(text) => self.warnings.push(text),
            LeaderAction::End(conclusion) => {
                let (outcome, exit_code) = (conclusion.outcome, conclusion.code);
                self.record.hear(&RunEvent::RunEnded { outcome, exit_code, steps: None });
                self.broadcast(&Order::Ended(conclusion.code));
                self.broadcast(&Order::Exit);
                assert!(self.conclusion.replace(conclusion).is_none());
            }
            _ => {}
        }
    }

    pub fn act(&mut self, agent: usize, action: AgentAction) {
        match (action, self.bug) {
            (
                AgentAction::Report(Report::Workers(generation, WorkerReport::Held(_))),
                Some(Bug::HoldHidesTheHighestStep),
            ) if agent > 0 => {
                self.report(agent, Report::Workers(generation, WorkerReport::Held(None)))
            }
            (AgentAction::Report(Report::Ping), Some(Bug::LeaseRenewsItself)) => {
                self.report(agent, Report::Ping);
                self.deliver(Message::Agent(agent, AgentInput::Order(Order::Pong)));
            }
            (AgentAction::Worker(_, WorkerCommand::Kill), Some(Bug::NeverKills)) => {}
            (AgentAction::Report(report), _) => self.report(agent, report),
            (AgentAction::Worker(index, command), _) => self.work(agent, index, command),
            (AgentAction::Spawn(start), _) => self.spawn(agent, &start),
            (
                AgentAction::OpenSlots(..) | AgentAction::Store(_) | AgentAction::StoreReply(..),
                _,
            ) => {}
            (AgentAction::Write(order), _) => self.write(agent, order),
            (AgentAction::Warn(text), _) => self.warnings.push(text),
            (AgentAction::Exit(code, _), _) => {
                let is_left = |worker: &ScriptedWorker| {
                    worker.agent == agent
                        && worker.is_alive
                        && worker.frozen != Some(ProcessState::InKernel)
                };
                self.check(!self.workers.iter().any(is_left), "an agent exited before its workers");
                let code =
                    if self.has_job && self.is_cut_off(agent) { self.lose_leader() } else { code };
                self.exit_codes[agent].get_or_insert(code);
                self.kill_agent(agent, false);
            }
        }
    }
}
