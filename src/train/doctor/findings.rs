//! What each rank finds out alone, and what that says about the allocation.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::table::Check;
use crate::error::Error;
use crate::train::precision::Precision;

/// Of the median.
const SLOW: f64 = 0.6;
const MAX_NAMED: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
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
    /// For each precision, what was wrong in it.
    pub faults: Vec<(Precision, Option<String>)>,
}

fn some_of(mut lines: impl Iterator<Item = String>, between: &str) -> String {
    let shown = Vec::from_iter(lines.by_ref().take(MAX_NAMED)).join(between);
    match lines.count() {
        0 => shown,
        more => format!("{shown}{between}and {more} more"),
    }
}

/// A line for each rank of which there is something to say.
fn by_rank(ranks: &[Findings], say: impl Fn(&Findings) -> Option<String>) -> Option<String> {
    let lines = ranks
        .iter()
        .enumerate()
        .filter_map(|(rank, it)| Some(format!("rank {rank} on {}: {}", it.host, say(it)?)));
    Some(some_of(lines, "\n")).filter(|text| !text.is_empty())
}

pub fn judge(ranks: &[Findings], run_dir: &str) -> Vec<Check> {
    let nodes = ranks.chunk_by(|a, b| a.host == b.host);
    let dealt =
        some_of(nodes.clone().map(|node| format!("{} on {}", node.len(), node[0].host)), ", ");
    let mut checks = vec![
        Check::ok("ranks", format!("{}: {dealt}", ranks.len())),
        Check::ok("network", format!("{} node(s), and each has reached the first", nodes.count())),
        match by_rank(ranks, |it| it.storage.clone()) {
            None => Check::ok("run directory", format!("{run_dir} is shared and writable")),
            Some(lines) => Check::failed(
                "run directory",
                lines,
                "work on a file system that all nodes share, or give --run-dir",
            ),
        },
    ];
    checks.extend(judge_gpus(ranks));
    let fewest = ranks.iter().map(|it| it.cpus).min().unwrap_or(0);
    checks.push(match ranks.iter().any(|it| it.gpu.is_some() && it.cpus < 2) {
        true => Check::warning(
            "CPUs",
            format!("{fewest} for a worker, too few to feed a GPU"),
            "raise --cpus-per-task, to 4 or more for each GPU",
        ),
        false => Check::ok("CPUs", format!("at least {fewest} for each worker")),
    });
    checks.extend(ranks.iter().all(|it| it.gflops > 0.0).then(|| judge_speed(ranks)));
    checks
}

fn judge_speed(ranks: &[Findings]) -> Check {
    let mut speeds = Vec::from_iter(ranks.iter().map(|it| it.gflops));
    speeds.sort_by(f64::total_cmp);
    let median = speeds[speeds.len() / 2];
    let lag = |it: &Findings| {
        (it.gflops < SLOW * median)
            .then(|| format!("{:.0}% of the others' speed", 100.0 * it.gflops / median))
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

fn judge_gpus(ranks: &[Findings]) -> Vec<Check> {
    let gpus = Vec::from_iter(ranks.iter().filter_map(|it| it.gpu.as_ref()?.as_ref().ok()));
    let unusable =
        |it: &Findings| Some(it.gpu.as_ref()?.as_ref().err()?.text.lines().next()?.into());
    let wrong = |it: &Findings| {
        let mut faults = it.gpu.as_ref()?.as_ref().ok()?.faults.iter();
        faults.find_map(|(precision, fault)| Some(format!("in {precision}, {}", fault.as_ref()?)))
    };
    let verdict = if let Some(lines) = by_rank(ranks, unusable) {
        return vec![Check::failed("GPUs", lines, "see the error below")];
    } else if gpus.is_empty() {
        return vec![Check::warning("GPUs", "none", "under Slurm, ask for some with --gres=gpu:N")];
    } else if let Some(lines) = by_rank(ranks, |it| it.gpu.is_none().then(|| "no GPU".into())) {
        Check::failed("GPUs", lines, "ask for GPUs on every node")
    } else if let Some(lines) = by_rank(ranks, wrong) {
        let remedy = "if other GPUs pass, leave that node out with --exclude and tell the cluster's staff; if all fail, try other versions of the libraries";
        Check::failed("GPUs", lines, remedy)
    } else {
        let mut kinds = BTreeMap::<_, usize>::new();
        for gpu in &gpus {
            let precisions =
                Vec::from_iter(gpu.faults.iter().map(|(it, _)| it.to_string())).join(", ");
            *kinds.entry(format!("{}: right in {precisions}", gpu.name)).or_default() += 1;
        }
        Check::ok(
            "GPUs",
            some_of(kinds.iter().map(|(kind, count)| format!("{count} x {kind}")), "\n"),
        )
    };
    let all = BTreeSet::from_iter(gpus.iter().flat_map(|gpu| gpu.libraries.iter().cloned()));
    let libraries = match all.len() > gpus[0].libraries.len() {
        true => Check::warning(
            "libraries",
            Vec::from_iter(all).join("\n"),
            "they differ between nodes: load the same modules on all",
        ),
        false => Check::ok("libraries", gpus[0].libraries.join("\n")),
    };
    vec![verdict, libraries]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rank_that_is_much_slower_is_named() {
        let ranks = [("a", 100.0), ("a", 80.0), ("b", 40.0), ("b", 105.0)];
        let ranks = ranks.map(|(host, gflops)| Findings {
            host: host.into(),
            gflops,
            ..Findings::default()
        });
        assert_eq!(judge_speed(&ranks).found, "rank 2 on b: 40% of the others' speed");
        assert_eq!(judge_speed(&ranks[..2]).found, "80 to 100 GFLOP/s a worker");
    }
}
