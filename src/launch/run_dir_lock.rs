//! Making the run directory this run's, unless it is another experiment's or in use.

use ddpl_shared::error::{Context, Result};
use ddpl_shared::run_dir::claim::{self, Claim, ClaimHolder};
use ddpl_shared::run_dir::events::History;
use ddpl_shared::run_dir::{RunDir, files, names};

use super::process::program::{Program, ProgramKind};
use super::{AgentContext, RunDirLocation};
use crate::cluster::slurm::controller;
use crate::record::experiment::ExperimentKind;
use crate::source::snapshot::CodeSnapshot;

pub struct RunDirLock {
    pub claim: Claim,
    pub history: History,
    /// The directory still names the config that `--allow-changes` is to replace. The new one
    /// is recorded only once the trainer has accepted the checkpoint under it.
    pub owes_experiment: bool,
    /// It has checkpoints, and no longer says whose they are.
    pub has_lost_experiment: bool,
    /// These source files differ from those of the run before.
    pub changed_files: Vec<String>,
}

impl RunDirLock {
    pub(super) fn acquire(
        AgentContext { placement, launch, run_dir }: AgentContext,
    ) -> Result<Self> {
        let replaces_another =
            || launch.experiment.replaces_another(run_dir, launch.options.allow_changes);
        replaces_another()?;
        let job = placement.job.as_ref().map(|job| claim::HolderJob {
            cluster: job.cluster.clone(),
            id: job.exact_id(),
            step: job.step,
            requeues: job.requeues,
        });
        let me = ClaimHolder::this_process(placement.host().into(), job.clone());
        let claim = Claim::acquire(run_dir, &me, |holder, is_this_users| {
            match job.as_ref().filter(|job| job.cluster == holder.cluster)? {
                job if job.id == holder.id && job.requeues != holder.requeues => Some(false),
                _ => controller::is_alive(&holder.id, holder.requeues, is_this_users),
            }
        })?;
        // Asked again, for the last holder may have been writing until now.
        let owes_experiment =
            replaces_another()? && launch.experiment.kind == ExperimentKind::Train;
        let attempt = format!("cannot write to {run_dir}");
        let has_lost_experiment = !run_dir.experiment().exists() && run_dir.has_trained_weights();
        if !owes_experiment {
            let is_kept = launch.location != RunDirLocation::Temporary;
            launch.experiment.record(run_dir, is_kept).or_input(&attempt)?;
        }
        files::remove_partial(run_dir.path());
        files::remove_partial(&run_dir.checkpoints());
        names::create_directories(&run_dir.logs(claim.run)).or_input(&attempt)?;
        let history = History::read(run_dir, job.as_ref().map(|job| job.id.as_str()))?;
        let changed_files = match launch.location {
            RunDirLocation::Temporary => Vec::new(),
            _ => record_code(&launch.program, run_dir, claim.run).or_input(&attempt)?,
        };
        Ok(Self { claim, history, owes_experiment, has_lost_experiment, changed_files })
    }
}

/// Returns the files that have changed.
fn record_code(program: &Program, run_dir: &RunDir, run: u32) -> std::io::Result<Vec<String>> {
    let mut code = match &program.options.frozen {
        _ if program.kind == ProgramKind::Trainer => CodeSnapshot::without_source(),
        Some(copy) => CodeSnapshot::read(copy).unwrap_or_default(),
        None => CodeSnapshot::observe(Some(program.file().as_ref())),
    };
    code.command = std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    code.write(&run_dir.logs(run))?;
    Ok(CodeSnapshot::before(run_dir, run)
        .map(|earlier| code.changed_since(&earlier))
        .unwrap_or_default())
}
