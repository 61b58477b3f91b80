//! Keeping a requeued job off bad nodes. Slurm takes any list, even one that no allocation can meet.

use std::collections::{BTreeMap, BTreeSet};

use super::command::{self, SlurmError, rows};
use super::{caller, hostlist};

/// ddpl excludes at most so many nodes for one job, on top of the user's own.
pub const MAX_EXCLUDED: usize = 8;

/// What Slurm knows of a running job and of the nodes that it could have.
pub struct NodeChoice {
    excluded: Vec<String>,
    /// The user has named these in `--nodelist`.
    required: Vec<String>,
    allocated: Vec<String>,
    least_nodes: usize,
    /// The nodes of its partition and reservation, each with its GPUs, features, CPUs and memory.
    kinds: BTreeMap<String, String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct ExclusionPlan {
    pub added: Vec<String>,
    /// The whole list: an update replaces it.
    list: Vec<String>,
    is_shorter: bool,
    pub warnings: Vec<String>,
}

/// A value of `scontrol show`. The first line and those from the command on hold free text.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let lines = text.lines().skip(1).take_while(|line| !line.trim().starts_with("Command="));
    let mut words = lines.flat_map(str::split_whitespace);
    words
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        .filter(|&value| value != "(null)")
}

impl NodeChoice {
    /// `least_wanted` is the start of the job's range of nodes, if it has one.
    pub fn ask(id: &str, least_wanted: Option<usize>) -> Result<Self, String> {
        let run = |program, words: &[&str]| {
            caller::run(program, words).map_err(|error| error.text().to_owned())
        };
        let nodes = |text, name| field(text, name).map_or(Ok(Vec::new()), hostlist::expand);
        let job = run("scontrol", &["show", "job", id])?;
        if job.contains(" HetJobOffset=") {
            return Err("the job is heterogeneous".into());
        }
        let format = command::format(&["NodeList", "Gres", "Features", "CPUs", "Memory"]);
        let partition = field(&job, "Partition").ok_or("scontrol names no partition")?;
        let listing = run("sinfo", &["--noheader", "--Node", "--partition", partition, &format])?;
        let kind = |[name, rest @ ..]: [&str; 5]| (name.to_owned(), rest.join("|"));
        let mut kinds = BTreeMap::from_iter(rows(&listing).map(kind));
        let reservation =
            field(&job, "Reservation").map(|name| run("scontrol", &["show", "reservation", name]));
        let reservation = reservation.transpose()?;
        if let Some(text) = &reservation {
            let reserved = nodes(text, "Nodes")?;
            kinds.retain(|name, _| reserved.contains(name));
        }
        let allocated = nodes(&job, "NodeList")?;
        // Slurm 22.05 does not show what was asked for, and a job that is sized by tasks or GPUs may
        // show fewer nodes than it needs.
        let mut asked = field(&job, "ReqTRES").unwrap_or_default().split(',');
        let least_nodes = asked.find_map(|resource| resource.strip_prefix("node=")?.parse().ok());
        Ok(Self {
            excluded: nodes(&job, "ExcNodeList")?,
            required: nodes(&job, "ReqNodeList")?,
            least_nodes: least_nodes
                .filter(|_| least_nodes == least_wanted)
                .unwrap_or(allocated.len()),
            allocated,
            kinds,
        })
    }

    pub fn excluded_count(&self) -> usize {
        self.excluded.len()
    }

    /// Only a node like one that the job has is sure to suit it.
    pub fn plan(&self, bad_nodes: &[String], cleared: &[String]) -> ExclusionPlan {
        let suitable =
            BTreeSet::from_iter(self.allocated.iter().filter_map(|node| self.kinds.get(node)));
        let mut plan = ExclusionPlan { list: self.excluded.clone(), ..ExclusionPlan::default() };
        plan.list.retain(|node| !cleared.contains(node));
        plan.is_shorter = plan.list.len() < self.excluded.len();
        let mut seen = BTreeSet::new();
        for (count, node) in bad_nodes.iter().filter(|&node| seen.insert(node)).enumerate() {
            let usable = self.kinds.iter().filter(|&(name, kind)| {
                suitable.contains(kind) && name != node && !plan.list.contains(name)
            });
            let obstacle = if plan.list.contains(node) {
                continue;
            } else if count >= MAX_EXCLUDED {
                format!("the job has had its {MAX_EXCLUDED} exclusions")
            } else if self.required.contains(node) {
                "the job's --nodelist names it".into()
            } else if usable.count() < self.least_nodes {
                "too few nodes like the job's would be left".into()
            } else {
                plan.list.push(node.clone());
                plan.added.push(node.clone());
                continue;
            };
            plan.warnings.push(format!("not excluding {node}: {obstacle}"));
        }
        plan
    }
}

impl ExclusionPlan {
    /// Slurm allows it only once the job has been requeued.
    pub fn apply(&self, id: &str) -> Result<(), SlurmError> {
        if self.added.is_empty() && !self.is_shorter {
            return Ok(());
        }
        let (job, list) = (format!("JobId={id}"), format!("ExcNodeList={}", self.list.join(",")));
        caller::run("scontrol", &["update", &job, &list]).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_keeps_the_users_exclusions_and_enough_nodes_of_its_kind() {
        let names = |list: &str| hostlist::expand(list).unwrap();
        let kind = |name: String| (name.clone(), name[..1].to_owned());
        let choice = |all: &str, required: &[&str]| NodeChoice {
            excluded: names("a4"),
            required: required.iter().map(|&name| name.into()).collect(),
            allocated: names("a[1-2]"),
            least_nodes: 2,
            kinds: names(all).into_iter().map(kind).collect(),
        };
        let plan = choice("a[1-4],b[1-9]", &[]).plan(&names("a2,a2,a1"), &[]);
        assert_eq!((plan.list, plan.added), (names("a4,a2"), names("a2")));
        assert_eq!(plan.warnings, ["not excluding a1: too few nodes like the job's would be left"]);
        assert!(choice("a[1-9]", &["a2"]).plan(&names("a2"), &[]).added.is_empty());
        assert_eq!(choice("a[1-99]", &[]).plan(&names("a[11-30]"), &[]).added, names("a[11-18]"));
        let cleared = choice("a[1-4]", &[]).plan(&[], &names("a4"));
        assert!(cleared.is_shorter && cleared.list.is_empty());
    }
}
