//! Reading a submission back, whichever release has made it.

use std::fs;

use ddpl_shared::error::{Context, Error, Result};
use serde_json::Value;

use super::job::{FORMAT, JobSpec, Work};
use super::options::SbatchOptions;
use crate::cluster::slurm::options::{directives, header};
use crate::cluster::slurm::submitted::AUTO_TIME_MIN;
use crate::record::submissions::SubmittedJob;

impl JobSpec {
    /// The script decides if the two disagree, since it invites the user to add commands.
    pub fn of(job: &SubmittedJob) -> Result<Self> {
        let stored = fs::read(job.files.spec()).unwrap_or_default();
        let stored: Value = serde_json::from_slice(&stored).unwrap_or_default();
        if stored["format"].as_u64() > Some(FORMAT.into()) {
            let path = job.files.spec();
            return Err(Error::input(format_args!("{} is from a newer ddpl", path.display()))
                .help("upgrade ddpl"));
        }
        match (serde_json::from_value::<Self>(stored), fs::read_to_string(job.files.script())) {
            (Ok(spec), Ok(script)) if spec.script()? == script => Ok(spec),
            (Ok(spec), Err(_)) => Ok(spec),
            (_, script) => {
                let script = script
                    .or_input(format_args!("cannot read {}", job.files.script().display()))
                    .map_err(|error| error.help("run ddpl submit again, with this --run-dir"))?;
                Self::from_script(&script, job.ids.len() as u32)
            }
        }
    }

    fn from_script(script: &str, chain: u32) -> Result<Self> {
        let mut options = SbatchOptions::default();
        options.add_words(directives(script))?;
        let body = &script[header(script).map(str::len).sum()..];
        let is_frozen = body.contains(" --frozen ");
        let is_time_min_auto = header(script).any(|line| line.trim_end() == AUTO_TIME_MIN);
        let work = Work::Script(body.into());
        Ok(Self { format: FORMAT, options, chain, is_frozen, is_time_min_auto, work })
    }
}
