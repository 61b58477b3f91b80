//! Making the run directory this run's, unless it is another experiment's or in use.

use std::sync::Arc;

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::claim::{self, Claim, ClaimHolder};
use ddpl_shared::run_dir::events::History;
use ddpl_shared::run_dir::kept::{BestScore, Mark, Marks};
use ddpl_shared::run_dir::parent::Parent;
use ddpl_shared::run_dir::{RunDir, files, names};

use super::job_dirs::{self, Bookmark};
use super::process::program::{Program, ProgramKind};
use super::user_commands::at_end;
use super::{AgentContext, RunDirLocation};
use crate::checkpoints::branch::Branch;
use crate::cluster::slurm::controller;
use crate::record::experiment::{Experiment, ExperimentKind};
use crate::record::submissions::Submission;
use crate::source::configs::{self, NamedConfigs};
use crate::source::frozen::FrozenSource;
use crate::source::snapshot::{CodeSnapshot, name_files};

pub struct RunDirLock {
    pub claim: Claim,
    pub history: History,
    /// The directory still names the config that `--allow-changes` is to replace. The new one
    /// is recorded only once the trainer has accepted the checkpoint under it.
    pub owes_experiment: bool,
    pub warnings: Vec<String>,
    /// These source files differ from those of the run before.
    pub changed_files: Vec<String>,
    pub named_configs: Option<Arc<NamedConfigs>>,
    pub bookmark: Option<Bookmark>,
    pub parent: Option<Parent>,
}

impl RunDirLock {
    pub(super) fn acquire(
        AgentContext { placement, launch, run_dir }: AgentContext,
    ) -> Result<Self> {
        let (allow_changes, mut warnings) = (launch.options.allow_changes, Vec::new());
        let replaces_another = || launch.experiment.replaces_another(run_dir, allow_changes);
        let plan_branch = || {
            let from = launch.options.from.as_deref();
            from.map(|from| Branch::plan(run_dir, from, launch.experiment.kind)).transpose()
        };
        // The error of a wrong --from says more, and a refusal must leave no claim in the parent.
        plan_branch()?;
        replaces_another()?;
        let frozen = launch.program.options.frozen.as_ref();
        let changed_configs = configs::check(run_dir, frozen, allow_changes)?;
        // That of `ddpl submit` always comes back to the same directory.
        let users_job = placement.job.as_ref().filter(|job| {
            !job.is_login && !Submission::has_made(run_dir, &[job.name(), job.exact_id()])
        });
        if let Some(job) = users_job
            && let Err(error) = job_dirs::refuse_second_start(job, run_dir, &launch.experiment)
        {
            if !allow_changes || matches!(launch.location, RunDirLocation::OfJob(_)) {
                return Err(error);
            }
            warnings.push(error.headline().into());
        }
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
        let is_another = replaces_another()?;
        let is_new =
            is_another || !changed_configs.is_empty() || Experiment::owner(run_dir)?.is_none();
        let owes_experiment = is_another && launch.experiment.kind == ExperimentKind::Train;
        let attempt = format!("cannot write to {run_dir}");
        if let Some(branch) = plan_branch()? {
            branch.make(run_dir)?;
        }
        let parent = Parent::read(run_dir)?;
        if parent.as_ref().is_some_and(|parent| !parent.is_whole) {
            return Err(Error::input(format_args!(
                "{run_dir} is a branch that was not made whole"
            ))
            .help("give its --from again"));
        }
        let mut left = parent
            .as_ref()
            .filter(|_| claim.run == 1)
            .map(Branch::files_left_behind)
            .unwrap_or_default();
        left.retain(|name| !run_dir.path().join(name).exists());
        if !left.is_empty() {
            warnings.push(format!(
                "a branch gets none of the files that the parent's script has written: {}\n  help: if it will read one, such as its best weights, copy that to {run_dir}",
                name_files(&left)
            ));
        }
        if !run_dir.experiment().exists() && run_dir.has_trained_weights() && parent.is_none() {
            warnings.push(format!(
                "{run_dir}/experiment.json is missing, so ddpl takes the files there for this experiment's"
            ));
        }
        if !changed_configs.is_empty() {
            warnings.push(format!("going on with the changed {}", name_files(&changed_configs)));
        }
        if let Some(job) = users_job.filter(|_| claim.run == 1)
            && matches!(launch.location, RunDirLocation::OfJob(_))
        {
            job_dirs::record_variables(job, run_dir).or_input(&attempt)?;
        }
        if !owes_experiment {
            let is_kept = launch.location != RunDirLocation::Temporary;
            launch.experiment.record(run_dir, is_kept).or_input(&attempt)?;
        }
        files::remove_partial(run_dir.path());
        files::remove_partial(&run_dir.checkpoints());
        names::create_directories(&run_dir.logs(claim.run)).or_input(&attempt)?;
        let mut history = History::read(run_dir, job.as_ref().map(|job| job.id.as_str()))?;
        history.branched_at = parent.as_ref().map(|parent| parent.step);
        if launch.options.job.keep.best.is_some() {
            let steps = Marks::read(run_dir).or_input(&attempt)?.steps(Mark::Best).into_iter();
            history.bests = steps.filter_map(|step| BestScore::read(run_dir, step)).collect();
        }
        if let Some(line) = launch.options.on_end.as_ref().filter(|_| job.is_some()) {
            at_end::leave_for_batch_script(run_dir, claim.run, line).or_input(&attempt)?;
        }
        let (program, mut changed_files, mut named_configs) = (&launch.program, Vec::new(), None);
        if launch.location != RunDirLocation::Temporary {
            changed_files = record_code(program, run_dir, claim.run).or_input(&attempt)?;
            if program.kind != ProgramKind::Trainer {
                configs::begin(run_dir, is_new).or_input(&attempt)?;
                named_configs =
                    NamedConfigs::watch(run_dir, &program.options.named_configs, frozen)
                        .map(Arc::new);
            }
        }
        warnings.extend(frozen.into_iter().flat_map(FrozenSource::replaced).map(|path| {
            format!("the source has changed since it was frozen, so the program gets the path of the copy of {}", path.display())
        }));
        let bookmark = users_job.map(|job| Bookmark::new(job, run_dir));
        Ok(Self {
            claim,
            history,
            owes_experiment,
            warnings,
            changed_files,
            named_configs,
            bookmark,
            parent,
        })
    }
}

/// Returns the files that have changed.
fn record_code(program: &Program, run_dir: &RunDir, run: u32) -> std::io::Result<Vec<String>> {
    let mut code = match &program.options.frozen {
        _ if program.kind == ProgramKind::Trainer => CodeSnapshot::without_source(),
        Some(copy) => CodeSnapshot::read(&copy.directory).unwrap_or_else(CodeSnapshot::lost),
        None => CodeSnapshot::observe(Some(program.file().as_ref())),
    };
    code.command = std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    code.write(&run_dir.logs(run))?;
    Ok(CodeSnapshot::before(run_dir, run)
        .map(|earlier| code.changed_since(&earlier))
        .unwrap_or_default())
}
