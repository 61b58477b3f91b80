//! `ddpl doctor`

use std::time::Duration;

use ddpl_shared::text::duration::brief;
use ddpl_trainer::{Check, DoctorTask};

use super::options::{LaunchFlags, default_run_dir};
use crate::cluster::Placement;
use crate::cluster::slurm::controller::{self, SlurmError, TimeLimit};
use crate::job::options::RequeueMode;
use crate::launch::process::program::Program;
use crate::launch::{Launch, RunDirLocation};
use crate::record::experiment::{Experiment, ExperimentKind};

/// Someone is waiting for the answer.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    pub flags: LaunchFlags,
}

fn ask_slurm(job: &str) -> Vec<Check> {
    let status = match controller::status(job) {
        Ok(status) => status,
        Err(SlurmError::Unavailable(why) | SlurmError::Failed(why)) => {
            let (signal, submit) =
                ("submit with --signal=USR1@120", "use ddpl submit, whose script requeues");
            return vec![
                Check::warning("time limit", format!("unknown: {why}"), signal),
                Check::warning("requeue", "ddpl cannot ask for one", submit),
            ];
        }
    };
    let limit = match status.time.filter(TimeLimit::is_real) {
        Some(time) => format!("{}, of which {} are left", brief(time.whole), brief(time.left)),
        None => "none".into(),
    };
    let refusal = |why, help| Check::warning("requeue", why, help);
    let requeue = if !status.is_batch {
        refusal("only a batch job can be requeued", "start long runs with ddpl submit")
    } else if !status.may_requeue {
        refusal("not allowed for this job", "submit with --requeue, as ddpl submit does")
    } else {
        Check::ok("requeue", "allowed")
    };
    vec![Check::ok("time limit", limit), requeue]
}

impl DoctorArgs {
    pub fn prepare(mut self, placement: &Placement) -> Launch {
        let job = placement.job.as_ref();
        let name = match job {
            Some(job) => format!("doctor-{}.{}", job.name(), job.step.unwrap_or(0)),
            None => format!("doctor-{}", placement.scheduler.name()),
        };
        // Never in the directory itself, which may hold an experiment.
        let location = match &self.flags.run_dir {
            Some(path) => RunDirLocation::OfJob(path.join(name)),
            None if placement.agent_nodes().count() > 1 => {
                RunDirLocation::OfJob(default_run_dir(&name))
            }
            None => RunDirLocation::Temporary,
        };
        let timeout = *self.flags.join_timeout.get_or_insert(JOIN_TIMEOUT);
        self.flags.keeping = Default::default();
        let mut options = self.flags.with_defaults();
        (options.job.requeue, options.job.expects_channel) = (RequeueMode::Never, true);
        let checks = job.filter(|_| placement.agent() == 0).map(|job| ask_slurm(&job.exact_id()));
        let task = DoctorTask { checks: checks.unwrap_or_default(), as_json: self.json, timeout };
        let task = serde_json::json!(task).to_string();
        let program = Program::own(["internal-doctor".into(), task.into()]);
        let experiment =
            Experiment::new(ExperimentKind::Run, [("command".into(), ["doctor"].into())].into());
        let mut launch =
            Launch { options, program, experiment, location, routing: Default::default() };
        launch.routing.prefix = Some(String::new());
        launch
    }
}
