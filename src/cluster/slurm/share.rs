//! What a job has on this node, for a shell that has logged in there and knows only the job's id.

use super::{caller, hostlist};

#[derive(Debug, PartialEq)]
pub enum NodeShare {
    /// It holds the node's name, and the indices of the job's GPUs on it.
    Here(String, Vec<usize>),
    Elsewhere,
}

/// Returns nothing if Slurm does not tell.
pub fn ask(job: u32, host: &str) -> Option<NodeShare> {
    let text = match caller::run("scontrol", &["--details", "show", "job", &job.to_string()]) {
        Err(error) if error.is_unknown_job() => return Some(NodeShare::Elsewhere),
        answer => answer.ok()?,
    };
    // Slurm's name for a node need not be its host's.
    let aliases = caller::run("scontrol", &["show", "aliases"]).unwrap_or_default();
    Some(parse(&text, job, &Vec::from_iter(aliases.split_whitespace().chain([host]))))
}

/// Only `scontrol` names the GPUs, in lines such as `Nodes=a[1-2] CPU_IDs=0 GRES=gpu:2(IDX:0-1)`.
fn parse(text: &str, job: u32, names: &[&str]) -> NodeShare {
    let start = format!("JobId={job} ");
    let lines = text
        .lines()
        .skip_while(|line| !line.starts_with(&start))
        .take_while(|line| !line.is_empty());
    let here = lines
        .filter_map(|line| line.trim().strip_prefix("Nodes=")?.split_once(' '))
        .find_map(|(nodes, rest)| {
            let node =
                hostlist::expand(nodes).ok()?.into_iter().find(|node| names.contains(&&**node))?;
            let of_kind = |(kind, _): &(&str, &str)| {
                kind.rsplit(['=', ',']).next().is_some_and(|name| name.starts_with("gpu"))
            };
            let lists = rest.split(')').filter_map(|gres| gres.split_once("(IDX:")).filter(of_kind);
            let indices = lists
                .flat_map(|(_, list)| hostlist::expand(&format!("[{list}]")).unwrap_or_default());
            Some(NodeShare::Here(node, indices.filter_map(|index| index.parse().ok()).collect()))
        });
    here.unwrap_or(NodeShare::Elsewhere)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_jobs_gpus_on_this_node_count() {
        let text = "JobId=71 JobName=a\n     Nodes=n3 CPU_IDs=0 GRES=gpu:1(IDX:0)\n\n\
            JobId=7 JobName=a\n   NumNodes=3\n     Nodes=n[1-2] CPU_IDs=0-3 Mem=9 GRES=nic:1(IDX:1),gpu:a100:3(IDX:0,2-3)\n\
            \x20    Nodes=n4 CPU_IDs=0 Mem=9 GRES=\n";
        assert_eq!(parse(text, 7, &["n2"]), NodeShare::Here("n2".into(), vec![0, 2, 3]));
        assert_eq!(parse(text, 7, &["n4"]), NodeShare::Here("n4".into(), vec![]));
        assert_eq!(parse(text, 7, &["n3"]), NodeShare::Elsewhere);
    }
}
