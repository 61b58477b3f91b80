//! What each rank finds out alone, and what that says about the allocation.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::error::Error;
use serde::{Deserialize, Serialize};

use super::table::Check;
use crate::config::Precision;

/// A rank is slow below this share of the median speed.
const SLOW_RATIO: f64 = 0.6;
const MAX_NAMED: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct RankFindings {
    pub host: String,
    pub cpus: usize,
    /// Why it cannot use the run directory together with rank 0.
    pub storage: Option<String>,
    pub gpu: Option<Result<GpuFindings, Error>>,
    pub gflops: f64,
}

#[derive(Serialize, Deserialize)]
pub struct GpuFindings {
    pub name: String,
    pub libraries: Vec<String>,
    pub precisions: Vec<Precision>,
    pub faults: Vec<String>,
    /// The first error that ended a test is kept whole, since the table has only headlines.
    pub error: Option<Error>,
    pub missing_nccl: Option<Error>,
}

impl RankFindings {
    fn usable_gpu(&self) -> Option<&GpuFindings> {
        self.gpu.as_ref()?.as_ref().ok()
    }

    pub fn into_error(self) -> Option<Error> {
        match self.gpu? {
            Ok(gpu) => gpu.error.or(gpu.missing_nccl),
            Err(error) => Some(error),
        }
    }
}

impl GpuFindings {
    pub fn add_error(&mut self, what: &str, error: Error) {
        self.faults.push(format!("{what}: {}", error.headline()));
        self.error.get_or_insert(error);
    }
}

/// A GPU that miscalculates can still take part.
pub fn can_sum(ranks: &[RankFindings]) -> bool {
    let has_nccl =
        |rank: &RankFindings| rank.usable_gpu().is_some_and(|gpu| gpu.missing_nccl.is_none());
    ranks.len() > 1 && (ranks.iter().all(has_nccl) || ranks.iter().all(|rank| rank.gpu.is_none()))
}

fn some_of(mut lines: impl Iterator<Item = String>, between: &str) -> String {
    let shown = Vec::from_iter(lines.by_ref().take(MAX_NAMED)).join(between);
    match lines.count() {
        0 => shown,
        more => format!("{shown}{between}and {more} more"),
    }
}

/// A line for each fault, with the ranks that have it. `faults` has those of each rank.
pub fn by_fault(
    ranks: &[RankFindings],
    faults: impl IntoIterator<Item: IntoIterator<Item = String>>,
) -> Option<String> {
    let mut found = Vec::<(String, Vec<String>)>::new();
    for ((rank, RankFindings { host, .. }), own) in ranks.iter().enumerate().zip(faults) {
        for fault in own {
            let at = found.iter().position(|(known, _)| *known == fault).unwrap_or_else(|| {
                found.push((fault, Vec::new()));
                found.len() - 1
            });
            found[at].1.push(format!("rank {rank} on {host}"));
        }
    }
    let lines = found
        .into_iter()
        .map(|(fault, ranks)| format!("{}: {fault}", some_of(ranks.into_iter(), ", ")));
    let text = Vec::from_iter(lines).join("\n");
    if text.is_empty() { None } else { Some(text) }
}

fn by_rank(
    ranks: &[RankFindings],
    say: impl Fn(&RankFindings) -> Option<String>,
) -> Option<String> {
    by_fault(ranks, ranks.iter().map(say))
}

pub fn judge(ranks: &[RankFindings], run_dir: &str) -> Vec<Check> {
    let nodes = ranks.chunk_by(|a, b| a.host == b.host);
    let dealt =
        some_of(nodes.clone().map(|node| format!("{} on {}", node.len(), node[0].host)), ", ");
    let mut checks = vec![
        Check::ok("ranks", format!("{}: {dealt}", ranks.len())),
        Check::ok("network", format!("{} node(s), and each has reached the first", nodes.count())),
        match by_rank(ranks, |rank| rank.storage.clone()) {
            None => Check::ok("run directory", format!("{run_dir} is shared and writable")),
            Some(lines) => Check::failed(
                "run directory",
                lines,
                "work on a file system that all nodes share, or give --run-dir",
            ),
        },
    ];
    checks.extend(judge_gpus(ranks));
    let fewest = ranks.iter().map(|rank| rank.cpus).min().unwrap_or(0);
    checks.push(if ranks.iter().any(|rank| rank.gpu.is_some() && rank.cpus < 2) {
        Check::warning(
            "CPUs",
            format!("{fewest} for a worker, too few to feed a GPU"),
            "raise --cpus-per-task, to 4 or more for each GPU",
        )
    } else {
        Check::ok("CPUs", format!("at least {fewest} for each worker"))
    });
    if ranks.iter().all(|rank| rank.gflops > 0.0) {
        checks.push(judge_speed(ranks));
    }
    let missing =
        by_rank(ranks, |rank| Some(rank.usable_gpu()?.missing_nccl.as_ref()?.headline().into()));
    if let Some(lines) = missing {
        checks.push(Check::failed("all-reduce", lines, "see the error below"));
    }
    checks
}

fn judge_speed(ranks: &[RankFindings]) -> Check {
    let mut speeds = Vec::from_iter(ranks.iter().map(|rank| rank.gflops));
    speeds.sort_by(f64::total_cmp);
    let median = speeds[speeds.len() / 2];
    let lag = |rank: &RankFindings| {
        (rank.gflops < SLOW_RATIO * median)
            .then(|| format!("{:.0}% of the others' speed", 100.0 * rank.gflops / median))
    };
    match by_rank(ranks, lag) {
        None => Check::ok(
            "speed",
            format!("{:.0} to {:.0} GFLOP/s a worker", speeds[0], speeds[speeds.len() - 1]),
        ),
        Some(lines) => Check::warning(
            "speed",
            lines,
            "all ranks wait for the slowest: if it stays so, leave that node out with --exclude",
        ),
    }
}

fn judge_gpus(ranks: &[RankFindings]) -> Vec<Check> {
    if ranks.iter().all(|rank| rank.gpu.is_none()) {
        return vec![Check::warning("GPUs", "none", "under Slurm, ask for some with --gres=gpu:N")];
    }
    let gpus = Vec::from_iter(ranks.iter().filter_map(RankFindings::usable_gpu));
    let mut kinds = BTreeMap::<_, usize>::new();
    for gpu in gpus.iter().filter(|gpu| gpu.faults.is_empty()) {
        let precisions = Vec::from_iter(gpu.precisions.iter().map(Precision::to_string)).join(", ");
        *kinds.entry(format!("{}: right in {precisions}", gpu.name)).or_default() += 1;
    }
    let right = some_of(kinds.iter().map(|(kind, count)| format!("{count} x {kind}")), "\n");
    let failures = [
        (
            by_rank(ranks, |rank| Some(rank.gpu.as_ref()?.as_ref().err()?.headline().into())),
            "see the error below",
        ),
        (
            by_rank(ranks, |rank| rank.gpu.is_none().then(|| "no GPU".into())),
            "ask for GPUs on every node",
        ),
        (
            by_fault(
                ranks,
                ranks
                    .iter()
                    .map(|rank| rank.usable_gpu().map_or(Vec::new(), |gpu| gpu.faults.clone())),
            ),
            "if other GPUs pass, leave that node out with --exclude and tell the cluster's staff; if all fail, try other versions of the libraries",
        ),
    ];
    let (lines, remedies): (Vec<_>, Vec<_>) =
        failures.into_iter().filter_map(|(lines, remedy)| Some((lines?, remedy))).unzip();
    let verdict = if lines.is_empty() {
        Check::ok("GPUs", right)
    } else {
        Check::failed(
            "GPUs",
            format!("{}\n{right}", lines.join("\n")).trim_end(),
            &remedies.join("; "),
        )
    };
    if gpus.is_empty() {
        return vec![verdict];
    }
    let all = BTreeSet::from_iter(gpus.iter().flat_map(|gpu| gpu.libraries.iter().cloned()));
    let libraries = if all.len() > gpus[0].libraries.len() {
        Check::warning(
            "libraries",
            Vec::from_iter(all).join("\n"),
            "they differ between nodes: load the same modules on all",
        )
    } else {
        Check::ok("libraries", gpus[0].libraries.join("\n"))
    };
    vec![verdict, libraries]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rank_that_is_much_slower_is_named() {
        let ranks = [("a", 100.0), ("a", 80.0), ("b", 40.0), ("b", 105.0)];
        let ranks = ranks.map(|(host, gflops)| RankFindings {
            host: host.into(),
            gflops,
            ..RankFindings::default()
        });
        assert_eq!(judge_speed(&ranks).found, "rank 2 on b: 40% of the others' speed");
        assert_eq!(judge_speed(&ranks[..2]).found, "80 to 100 GFLOP/s a worker");
    }
}
