//! The first command of each job of a chain. Stored batch scripts call it, so it must stay.

use std::path::PathBuf;

use ddpl_shared::error::{Result, exit};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::events::{self, RunEvent, RunOutcome};

use crate::cluster::ProcessEnv;
use crate::cluster::slurm::comment::EndingNote;
use crate::cluster::slurm::{SlurmJob, controller};
use crate::job::signal::Signal;
use crate::job::succession::{self, EarlierLink};
use crate::record::ending;
use crate::record::submissions::Submission;

/// Returns 75 if there is work for this job, and else the code to end it with.
pub fn gate(run_dir: PathBuf) -> Result<u8> {
    let run_dir = RunDir::new(run_dir);
    let own = SlurmJob::read(&ProcessEnv::observe())?.map(|job| job.name());
    let chain = Submission::current_job(&run_dir).map(|job| job.ids).unwrap_or_default();
    let is_own = |id: &String| {
        Some(id) == own.as_ref()
            || own.as_ref().is_some_and(|own| own.starts_with(&format!("{id}_")))
    };
    let places =
        [run_dir.clone(), RunDir::new(run_dir.path().parent().unwrap_or(run_dir.path()).into())];
    let older =
        places.iter().flat_map(|place| Submission::all_jobs(place).into_iter().rev().skip(1));
    if !chain.iter().any(is_own) && older.flat_map(|job| job.ids).any(|id| is_own(&id)) {
        eprintln!("ddpl: nothing to do, since a later submission has replaced this chain");
        return Ok(exit::by_signal(Signal::TERM.0));
    }
    let earlier = &chain[..chain.iter().position(|id| Some(id) == own.as_ref()).unwrap_or(0)];
    // Only the last of them that got to run ddpl counts, and those after it.
    let (mut first, mut is_of_chain, mut last_run, mut outcome) = (0, false, None, None);
    for (_, run, event) in events::read(&run_dir)? {
        match event {
            RunEvent::RunStarted { job, element, .. } => {
                let at =
                    earlier.iter().position(|id| Some(id) == element.as_ref().or(job.as_ref()));
                is_of_chain = at.is_some();
                if let Some(at) = at {
                    (first, last_run, outcome) = (at, Some(run), None);
                }
            }
            RunEvent::RunEnded { outcome: ended, .. } if is_of_chain => outcome = Some(ended),
            _ => {}
        }
    }
    let unended = last_run.filter(|_| outcome.is_none());
    if unended.is_some() && own.is_some_and(|own| EndingNote::Finished.is_on(&own)) {
        outcome = Some(RunOutcome::Finished);
    }
    let links = earlier.iter().enumerate().skip(first).map(|(at, id)| EarlierLink {
        outcome: outcome.filter(|_| at == first),
        slurm_state: controller::final_state(id),
    });
    Ok(succession::end_of_chain(links).map_or(exit::UNFINISHED, |(code, how)| {
        eprintln!("ddpl: nothing to do, since an earlier job of this chain {how}");
        if let Some(run) = unended.filter(|_| code == exit::FINISHED) {
            let _ = ending::record_as_finished(&run_dir, run);
        }
        code
    }))
}
