//! The variables that describe the job which `ddpl submit` is called from. sbatch would pass them
//! on, and the new job's `srun` would take many of them for options.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::Path;

use ddpl_shared::channel;

use crate::cluster::ProcessEnv;
use crate::cluster::slurm::variables;

/// The variables to replace, or with no value to remove.
pub fn undone(process_env: &ProcessEnv) -> Vec<(String, Option<OsString>)> {
    let get = |name: &str| process_env.variables.get(name);
    let is_of_job =
        |name, value| get("SLURM_JOB_ID").is_some_and(|job| variables::is_of_job(job, name, value));
    // What a worker has changed since is the user's own.
    let of_worker: BTreeMap<String, String> = get(channel::env::ADDED)
        .and_then(|added| serde_json::from_str(added).ok())
        .unwrap_or_default();
    let inherited = process_env.variables.iter().filter(|&(name, value)| {
        is_of_job(name, value) || of_worker.get(name) == Some(value) || name.starts_with("_DDPL_")
    });
    let mut changes = Vec::from_iter(inherited.map(|(name, _)| (name.clone(), None)));
    let private = get(channel::env::SOCKET).and_then(|socket| Path::new(socket).parent());
    if let Some((private, path)) = private.zip(get("PYTHONPATH")) {
        let own = env::join_paths(env::split_paths(path).filter(|part| !part.starts_with(private)));
        changes.push(("PYTHONPATH".into(), own.ok().filter(|own| !own.is_empty())));
    }
    changes
}
