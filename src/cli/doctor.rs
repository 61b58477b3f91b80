//! `ddpl doctor`

use super::options::{Flags, default_run_dir};
use crate::cluster::Placement;
use crate::job::leader::requeue::Mode;
use crate::launch::process::program::Program;
use crate::launch::{Home, Launch};
use crate::record::experiment::{Experiment, Kind};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub flags: Flags,
}

impl Arguments {
    pub fn prepare(self, placement: &Placement) -> Launch {
        // Only tasks that must find each other's key need a directory in common.
        let shared = placement
            .job
            .as_ref()
            .and_then(|job| Some(format!("doctor-{}.{}", job.name(), job.step?)));
        let home = match self.flags.run_dir.clone().or(shared.map(|name| default_run_dir(&name))) {
            Some(path) => Home::OfJob(path),
            None => Home::Temporary,
        };
        let mut options = self.flags.with_defaults();
        options.policy.mode = Mode::Never;
        let experiment = Experiment::new(Kind::Run, [("command".into(), ["doctor"].into())].into());
        Launch::new(options, Program::own(["internal-doctor".into()]), experiment, home)
    }
}
