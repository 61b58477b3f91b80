//! Reading a submission back, whichever release has made it.

use std::fs;

use ddpl_shared::error::{Context, Error, Result};
use serde_json::Value;

use super::job::{FORMAT, JobSpec, Work};
use super::options::SbatchOptions;
use super::script::DIRECTIVE;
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
        let is_header = |line: &&str| line.starts_with('#') || line.trim().is_empty();
        let header = Vec::from_iter(script.split_inclusive('\n').take_while(is_header));
        let words = header.iter().filter_map(|line| shlex::split(line.strip_prefix(DIRECTIVE)?));
        let mut options = SbatchOptions::default();
        options.add_words(words.flatten())?;
        let body = &script[header.concat().len()..];
        let is_frozen = body.contains(" --frozen ");
        Ok(Self { format: FORMAT, options, chain, is_frozen, work: Work::Script(body.into()) })
    }
}
