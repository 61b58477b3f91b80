//! The tasks and CPUs that ddpl asks for where the user has not. Slurm's own default is one CPU for
//! all of a node's GPUs. Which options go together depends on its version, the nodes and the site's
//! limits, so Slurm is asked.

use super::options::SbatchOptions;

const CPUS_PER_WORKER: usize = 4;
const TASK_OPTIONS: [&str; 4] =
    ["ntasks", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-socket"];
const GPU_OPTIONS: [&str; 4] = ["gpus", "gpus-per-task", "gpus-per-socket", "ntasks-per-gpu"];

fn has_any(options: &SbatchOptions, names: &[&str]) -> bool {
    names.iter().any(|name| options.has(name))
}

fn has_per_task(options: &SbatchOptions, resource: &str) -> bool {
    options.value("tres-per-task").is_some_and(|all| all.contains(resource))
}

fn gpus_per_node(options: &SbatchOptions) -> Option<usize> {
    let mut resources = options.value("gres").into_iter().flat_map(|all| all.split(','));
    let of_gres = resources.find(|gres| gres.starts_with("gpu"));
    let last = of_gres.or(options.value("gpus-per-node"))?.rsplit(':').next()?;
    Some(last.parse().unwrap_or(1))
}

/// The ways to ask for so many CPUs for each worker, the best first.
fn cpu_options(options: &SbatchOptions, count: usize) -> Vec<(&'static str, usize)> {
    let has_cpus = has_any(options, &["cpus-per-task", "cpus-per-gpu", "exclusive"]);
    if has_cpus || has_per_task(options, "cpu") {
        return Vec::new();
    }
    let tasks = match options.value("ntasks-per-node") {
        Some(tasks) => tasks.parse().ok(),
        None => (!has_any(options, &TASK_OPTIONS)).then_some(1),
    };
    let per_task = |workers: usize| ("cpus-per-task", count.saturating_mul(workers.max(1)));
    let (per_gpu, gpus) = (("cpus-per-gpu", count), gpus_per_node(options));
    match gpus.zip(tasks).and_then(|(gpus, tasks)| gpus.checked_div(tasks)) {
        Some(workers) => vec![per_task(workers), per_gpu],
        None if has_any(options, &GPU_OPTIONS) || has_per_task(options, "gpu") => {
            vec![per_gpu, per_task(1)]
        }
        None if gpus.is_some() => vec![per_task(1), per_gpu],
        None => vec![per_task(1)],
    }
}

/// `would_run` gives no answer if Slurm does not. Options that it refuses even as the user gave them
/// get the usual additions, and then sbatch says what is wrong.
pub fn complete(
    given: &SbatchOptions,
    would_run: impl Fn(&SbatchOptions) -> Option<bool>,
) -> SbatchOptions {
    let with = |options: &SbatchOptions, (name, count): (&str, usize)| {
        let mut options = options.clone();
        options.add_default(name, count.to_string());
        options
    };
    // With one task a node, Slurm 22.05 gives a range of nodes its least.
    let is_range = given.value("nodes").is_some_and(|nodes| nodes.contains('-'));
    let mut base = given.clone();
    if !is_range && !has_any(given, &TASK_OPTIONS) {
        base = with(given, ("ntasks-per-node", 1));
    }
    let cpus = (1..=CPUS_PER_WORKER).rev().flat_map(|count| cpu_options(given, count));
    let cpus = Vec::from_iter(cpus);
    let usual = cpus.first().map_or(base.clone(), |&best| with(&base, best));
    if usual == *given || would_run(&usual) != Some(false) || would_run(given) != Some(true) {
        return usual;
    }
    if base != *given && would_run(&base) != Some(true) {
        base = given.clone();
    }
    let mut others = cpus.into_iter().map(|cpus| with(&base, cpus));
    others.find(|options| *options != usual && would_run(options) == Some(true)).unwrap_or(base)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn added(given: &str, would_run: impl Fn(&SbatchOptions) -> Option<bool>) -> String {
        let mut options = SbatchOptions::default();
        options.add_words(given.split_whitespace().map(String::from)).unwrap();
        let (own, all) = (options.words(str::to_owned), complete(&options, would_run));
        all.words(str::to_owned).strip_suffix(&own[..]).unwrap().join(" ")
    }

    #[test]
    fn only_what_the_user_left_open_is_added() {
        for (given, expected) in [
            ("", "--cpus-per-task=4 --ntasks-per-node=1"),
            ("-N2 --gres gpu:a100:8", "--cpus-per-task=32 --ntasks-per-node=1"),
            ("--gres=gpu:4 --ntasks-per-node=4", "--cpus-per-task=4"),
            ("--gres=gpu:4 --tasks-per-node=2", "--cpus-per-task=8"),
            ("--gres=gpu:2 --ntasks-per-gpu=1", "--cpus-per-gpu=4"),
            ("--tres-per-task=cpu=2 -n1", ""),
            ("-c2 -n1", ""),
            ("-N2-3 --gres=gpu:2", "--cpus-per-task=8"),
            ("-G 16 -n16", "--cpus-per-gpu=4"),
            ("--exclusive", "--ntasks-per-node=1"),
        ] {
            assert_eq!(added(given, |_| None), expected, "{given}");
        }
    }

    #[test]
    fn a_small_node_gets_as_many_cpus_as_fit() {
        let fits = |options: &SbatchOptions| {
            let count = |name| options.value(name).map_or(0, |text| text.parse().unwrap());
            Some(count("cpus-per-task") + 8 * count("cpus-per-gpu") <= 20)
        };
        assert_eq!(added("--gres=gpu:8", fits), "--cpus-per-task=16 --ntasks-per-node=1");
        assert_eq!(added("-n1", |_| Some(false)), "--cpus-per-task=4");
    }
}
