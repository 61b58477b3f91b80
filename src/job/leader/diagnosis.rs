//! Which ranks hold up a hung job, as opposed to those that wait for them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ddpl_shared::error::Error;

use super::timers::INSPECTION_TIMEOUT;
use super::worker_set::{PartContext, WorkerSet};
use crate::job::protocol::ProcessState::{self, InKernel, Stopped};
use crate::job::protocol::{WorkerOrder, WorkerSnapshot};

const MAX_STACKS_SHOWN: usize = 4;
/// An innermost frame with one of these in it waits for other ranks. DDP does in the backward pass.
const WAITING_FRAMES: [&str; 5] = [
    "/torch/distributed/",
    "/_ddpl_steps.py",
    "/torch/nn/parallel/",
    "/torch/autograd/",
    "/ddpl/_channel.py",
];

/// All ranks are asked where they are, for a hang or for `ddpl stacks`.
pub struct Inspection {
    pub until: Instant,
    unheard: BTreeSet<u32>,
    /// Equal sightings are kept once.
    groups: BTreeMap<WorkerSnapshot, Vec<u32>>,
}

fn is_waiting(snapshot: &WorkerSnapshot) -> bool {
    let innermost = snapshot.stack.last().filter(|frame| !frame.ends_with(" in wait_for_data"));
    innermost.is_some_and(|frame| WAITING_FRAMES.iter().any(|part| frame.contains(part)))
}

impl Inspection {
    pub fn begin(cx: &mut PartContext) -> Self {
        cx.broadcast(WorkerOrder::Inspect);
        let (until, unheard) = (cx.now + INSPECTION_TIMEOUT, cx.workers.live.clone());
        Self { until, unheard, groups: BTreeMap::new() }
    }

    pub fn add(&mut self, rank: u32, snapshot: WorkerSnapshot) {
        if self.unheard.remove(&rank) {
            self.groups.entry(snapshot).or_default().push(rank);
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now >= self.until || self.unheard.is_empty()
    }

    pub fn has_rank_in_debugger(&self) -> bool {
        self.groups.keys().any(|seen| seen.state == ProcessState::InDebugger)
    }

    fn ranks(&self, is_wanted: impl Fn(&WorkerSnapshot) -> bool) -> Vec<u32> {
        let groups = self.groups.iter().filter(|(snapshot, _)| is_wanted(snapshot));
        let mut ranks: Vec<_> = groups.flat_map(|(_, ranks)| ranks).copied().collect();
        ranks.sort_unstable();
        ranks
    }

    fn in_state(&self, state: ProcessState) -> Vec<u32> {
        self.ranks(|seen| seen.state == state)
    }

    /// The largest group comes first.
    fn stacks(&self) -> Vec<(&[String], Vec<u32>)> {
        let mut stacks = BTreeMap::<&[String], Vec<u32>>::new();
        for (snapshot, ranks) in self.groups.iter().filter(|(seen, _)| !seen.stack.is_empty()) {
            stacks.entry(&snapshot.stack).or_default().extend(ranks);
        }
        stacks.values_mut().for_each(|ranks| ranks.sort_unstable());
        let mut stacks = Vec::from_iter(stacks);
        stacks.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
        stacks
    }

    /// Goes by the strongest sign that any rank shows.
    fn suspects(&self) -> Option<(Vec<u32>, String)> {
        let furthest = self.groups.keys().filter_map(|seen| seen.step).max();
        let hindmost =
            self.groups.keys().filter(|seen| !is_waiting(seen)).map(|seen| seen.step).min();
        let behind = hindmost.filter(|&step| step < furthest);
        let lag = match behind.flatten() {
            Some(step) => format!("behind, at step {step}"),
            None => "behind, with no step yet".into(),
        };
        let stacks = self.stacks();
        let usual =
            stacks.first().filter(|(_, ranks)| 2 * ranks.len() > self.ranks(|_| true).len());
        let has_waiters = self.groups.keys().any(is_waiting);
        let is_elsewhere =
            |seen: &WorkerSnapshot| usual.is_some_and(|(stack, _)| seen.stack != *stack);
        let signs = [
            (self.in_state(Stopped), "stopped by a signal"),
            (Vec::from_iter(self.unheard.clone()), "frozen, with the process that watches it"),
            (self.ranks(|seen| Some(seen.step) == behind && !is_waiting(seen)), &lag),
            (self.in_state(InKernel), "stuck in the kernel, as on a file system or a driver"),
            (self.ranks(|seen| has_waiters && !is_waiting(seen)), "keeping the others waiting"),
            (self.ranks(is_elsewhere), "not where the others are"),
        ];
        let (ranks, sign) = signs.into_iter().find(|(ranks, _)| !ranks.is_empty())?;
        Some((ranks, sign.into()))
    }

    /// Every rank, with equal stacks folded.
    pub fn list_all(&self, workers: &WorkerSet) -> String {
        let stacks = self.stacks().into_iter().map(|(stack, ranks)| {
            let ranks = workers.name_ranks(&ranks);
            format!("{ranks}, innermost frame last:\n  {}\n", stack.join("\n  "))
        });
        let remarks = [
            (self.ranks(|seen| seen.stack.is_empty()), "no Python stack"),
            (self.in_state(Stopped), "stopped by a signal"),
            (self.in_state(InKernel), "in the kernel, as on a file system or a driver"),
            (Vec::from_iter(self.unheard.clone()), "no answer"),
            (Vec::from_iter(workers.finished.clone()), "finished"),
        ];
        let remarks = remarks.into_iter().filter(|(ranks, _)| !ranks.is_empty());
        let remarks =
            remarks.map(|(ranks, remark)| format!("{}: {remark}\n", workers.name_ranks(&ranks)));
        Vec::from_iter(stacks.chain(remarks)).join("\n")
    }

    pub fn report(&self, symptom: &str, workers: &WorkerSet) -> Error {
        let (suspects, verdict) = match self.suspects() {
            Some((ranks, observation)) => {
                let verb = if ranks.len() == 1 { "is" } else { "are" };
                let verdict = format!("{} {verb} {observation}", workers.name_ranks(&ranks));
                (ranks, verdict)
            }
            None => (Vec::new(), "no rank stands out".into()),
        };
        let mut stacks = self.stacks();
        stacks.sort_by_key(|(_, ranks)| suspects.binary_search(&ranks[0]).is_err());
        let mut error = Error::failed(format_args!("{symptom}: {verdict}"));
        for (stack, ranks) in stacks.iter().take(MAX_STACKS_SHOWN) {
            error = error.quote(format_args!("the stack of {}", workers.name_ranks(ranks)), stack);
        }
        match stacks.len().saturating_sub(MAX_STACKS_SHOWN) {
            0 => error,
            more => error.note(format_args!("and {more} other stack(s)")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITS: &str = "File \"/env/torch/distributed/distributed_c10d.py\", line 9 in all_reduce";

    /// Each rank is given as its step, its innermost frame and its state.
    fn suspects(ranks: &[(u64, &str, ProcessState)]) -> Option<(Vec<u32>, String)> {
        let unheard = (0..ranks.len() as u32).collect();
        let mut diagnosis = Inspection { until: Instant::now(), unheard, groups: BTreeMap::new() };
        for (rank, &(step, frame, state)) in (0..).zip(ranks) {
            let stack = frame.lines().map(String::from).collect();
            diagnosis.add(rank, WorkerSnapshot { step: Some(step), state, stack });
        }
        diagnosis.suspects()
    }

    #[test]
    fn ranks_that_wait_are_never_blamed() {
        use ProcessState::{InKernel, Ordinary, Stopped};
        for (ranks, culprits, observation) in [
            (&[(4, "", Ordinary), (5, "", Stopped)][..], &[1][..], "stopped"),
            (&[(5, "", Ordinary), (4, "", Ordinary), (5, "", InKernel)], &[1], "behind, at step 4"),
            (&[(5, "", Ordinary), (5, "", InKernel)], &[1], "stuck in the kernel"),
            // It has left out a collective, and so is ahead.
            (&[(4, WAITS, Ordinary), (5, "load", Ordinary)], &[1], "keeping"),
            (&[(5, "a", Ordinary), (5, "a", Ordinary), (5, WAITS, Ordinary)], &[0, 1], "keeping"),
            (
                &[(5, "item", Ordinary), (5, "load", Ordinary), (5, "item", Ordinary)],
                &[1],
                "not where",
            ),
        ] {
            let (found, why) = suspects(ranks).unwrap();
            assert!(
                found == culprits && why.starts_with(observation),
                "{ranks:?}: {found:?} {why}"
            );
        }
        assert_eq!(suspects(&[(5, "a", Ordinary), (5, "b", Ordinary)]), None);
        assert_eq!(suspects(&[(5, WAITS, Ordinary); 3]), None);
    }
}
