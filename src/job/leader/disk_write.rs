//! Taking one copy from the agents' memory to the disk: digest, write, publish.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::LeaderAction;
use super::timers::SAVE_TIMEOUT;
use super::worker_set::PartContext;
use crate::job::protocol::{Order, WriteError, WriteOrder, WriteResult, WriteStage};

pub struct DiskWrite {
    order: WriteOrder,
    pub since: Instant,
    /// Rank 0's agent.
    publisher: usize,
    /// The agents that have yet to finish this stage.
    busy: BTreeSet<usize>,
    checksums: BTreeMap<u32, u32>,
    error: Option<WriteError>,
}

impl DiskWrite {
    pub fn begin(cx: &mut PartContext, number: u32, slot: usize) -> Self {
        let is_alone = cx.workers.agent_of.len() == 1;
        let stage = if is_alone { WriteStage::Write } else { WriteStage::Digest };
        let (busy, checksums, error) = Default::default();
        let (order, publisher) = (WriteOrder { number, slot, stage }, cx.workers.agent_of[0]);
        let mut write = Self { order, since: cx.now, publisher, busy, checksums, error };
        write.give_orders(cx);
        write
    }

    pub fn slot(&self) -> usize {
        self.order.slot
    }

    pub fn deadline(&self) -> Instant {
        self.since + SAVE_TIMEOUT
    }

    fn give_orders(&mut self, cx: &mut PartContext) {
        self.busy = match self.order.stage {
            WriteStage::Write => cx.workers.agent_of.iter().copied().collect(),
            _ => [self.publisher].into(),
        };
        let tell = |&agent| LeaderAction::Tell(agent, Order::Write(self.order.clone()));
        cx.out.extend(self.busy.iter().map(tell));
    }

    pub fn hear(&mut self, agent: usize, host: &str, number: u32, result: WriteResult) {
        if number == self.order.number && self.busy.remove(&agent) {
            match result {
                Ok(checksums) => self.checksums.extend(checksums),
                Err(WriteError::Failed(why)) => {
                    self.error.get_or_insert(WriteError::Failed(format!("{why} (on {host})")));
                }
                Err(diverged) => self.error = Some(diverged),
            }
        }
    }

    /// Returns whether it can no longer end well without this agent.
    pub fn needs(&self, agent: usize) -> bool {
        self.order.stage == WriteStage::Digest
            || agent == self.publisher
            || self.busy.contains(&agent)
    }

    /// Returns how it has ended, once it has.
    pub fn advance(&mut self, cx: &mut PartContext, step: u64) -> Option<Result<(), WriteError>> {
        if !self.busy.is_empty() {
            let hosts = || cx.workers.hosts.of_agents(&self.busy);
            let is_late = cx.now >= self.deadline();
            let why = || format!("waited half an hour for the disk on {}", hosts());
            return is_late.then(|| Err(WriteError::Failed(why())));
        }
        self.order.stage = match (&self.order.stage, &self.error) {
            (WriteStage::Discard, _) | (WriteStage::Publish { .. }, None) => {
                return Some(self.error.take().map_or(Ok(()), Err));
            }
            (_, Some(_)) => WriteStage::Discard,
            (WriteStage::Digest, None) => WriteStage::Write,
            (WriteStage::Write, None) => {
                WriteStage::Publish { step, checksums: self.checksums.values().copied().collect() }
            }
        };
        self.give_orders(cx);
        None
    }
}
