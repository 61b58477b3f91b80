//! Ranks whose own part of a step is longer than the others', window after window.

use std::collections::BTreeMap;

use ddpl_shared::ranks::name_ranks;
use ddpl_shared::text::list;

use super::sample::StepWindow;
use super::{LEAST_SECONDS, LEAST_STEPS, median, step_time};
use crate::record::performance::{Finding, FindingKind, StepSplit};

const SLOWER: f64 = 1.2;
/// A rank counts as slow while it was in this share of its latest windows.
const USUALLY: f64 = 0.75;
const WINDOWS: std::ops::RangeInclusive<u32> = 6..=16;
/// What it must have cost: this share of its time, or so many seconds if it is slow still.
const LEAST_SHARE: f64 = 0.05;
const LEAST_COST: f64 = 60.0;

#[derive(Default)]
pub struct SlowRanks(BTreeMap<u32, RankPace>);

#[derive(Default)]
struct RankPace {
    latest: StepWindow,
    is_judged: bool,
    /// A bit for each window, the newest lowest.
    was_slow: u16,
    windows: u32,
    all: StepSplit,
    /// Sums over the windows in which it has counted as slow.
    slow: StepSplit,
    own: f64,
    usual: f64,
}

impl RankPace {
    fn is_slow(&self) -> bool {
        let windows = self.windows.min(*WINDOWS.end());
        WINDOWS.contains(&windows)
            && f64::from(self.was_slow.count_ones()) >= USUALLY * f64::from(windows)
    }

    fn is_reported(&self) -> bool {
        let cost = self.own - self.usual;
        let is_costly =
            cost >= LEAST_SHARE * self.all.total() || (cost >= LEAST_COST && self.is_slow());
        is_costly && self.all.total() >= LEAST_SECONDS && self.all.steps >= LEAST_STEPS
    }
}

impl SlowRanks {
    pub fn add(&mut self, rank: u32, window: StepWindow) {
        let pace = self.0.entry(rank).or_default();
        (pace.latest, pace.is_judged) = (window, false);
        pace.all += window.split;
    }

    /// Holds the windows that have come against the usual rank's latest.
    pub fn compare(&mut self) {
        let latest = || self.0.values().map(|window| window.latest);
        let Some(usual) = median(latest().map(|window| window.own)) else { return };
        let others_wait =
            median(latest().filter(|window| window.own <= usual).map(|window| window.peers));
        for pace in self.0.values_mut().filter(|pace| !pace.is_judged) {
            let StepWindow { own, split, .. } = pace.latest;
            // Ranks that never wait for one another may have work of their own.
            let is_slow = own > SLOWER * usual && others_wait >= Some((own - usual) / 2.0);
            pace.was_slow = pace.was_slow << 1 | u16::from(is_slow);
            (pace.windows, pace.is_judged) = (pace.windows.saturating_add(1), true);
            if is_slow && pace.is_slow() {
                pace.slow += split;
                pace.own += own * split.steps as f64;
                pace.usual += usual * split.steps as f64;
            }
        }
    }

    pub fn ranks(&self) -> Vec<u32> {
        self.0.iter().filter(|(_, pace)| pace.is_reported()).map(|(&rank, _)| rank).collect()
    }

    /// Returns the sum of all steps, for each rank.
    pub fn splits(&self) -> impl Iterator<Item = (u32, StepSplit)> {
        self.0.iter().map(|(&rank, pace)| (rank, pace.all))
    }

    pub fn finding(&self, hosts: &BTreeMap<u32, String>) -> Option<Finding> {
        let ranks = self.ranks();
        let worst = ranks
            .iter()
            .map(|rank| &self.0[rank])
            .max_by(|a, b| (a.own - a.usual).total_cmp(&(b.own - b.usual)))?;
        let mut nodes = Vec::from_iter(ranks.iter().filter_map(|rank| hosts.get(rank).cloned()));
        nodes.dedup();
        let on_those = hosts.values().filter(|host| nodes.contains(host)).count();
        let is_whole_node = on_those == ranks.len() && ranks.len() > nodes.len();
        let (named, count, nodes) = (name_ranks(&ranks), nodes.len(), list(nodes));
        let who = match (is_whole_node, ranks.len()) {
            (true, _) if count == 1 => format!("the node {nodes} ({named}) keeps"),
            (true, _) => format!("the nodes {nodes} ({named}) keep"),
            (false, 1) => format!("{named} on {nodes} keeps"),
            (false, _) => format!("{named} on {nodes} keep"),
        };
        let [own, usual] =
            [worst.own, worst.usual].map(|seconds| step_time(seconds / worst.slow.steps as f64));
        let is_data = worst.slow.data > (worst.own - worst.usual) / 2.0
            && worst.slow.data > worst.slow.work / 2.0;
        let cause = if is_data { ", much of it waiting for data" } else { "" };
        let remedy = if is_data {
            "see whether its samples are larger, or its way to the files is slower"
        } else {
            "even out the ranks' work; if it is even, keep the job off that node with sbatch's --exclude"
        };
        let evidence = format!(
            "{who} the others waiting: a step's own part takes {own} there{cause}, and {usual} elsewhere"
        );
        Some(Finding::new(FindingKind::SlowRank, evidence, remedy))
    }
}
