//! `--on-resume`: arguments that a script gets only when it has a checkpoint.

mod wholeness;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::events::{self, RunEvent, RunOutcome};
use ddpl_shared::run_dir::{RunDir, names};
use ddpl_shared::text::fill;

use crate::job::leader::FoundCheckpoint;

const USUAL_PLACES: [&str; 6] = [
    "{run_dir}/checkpoints/*",
    "{run_dir}/checkpoint*",
    "{run_dir}/*.pt",
    "{run_dir}/*.pth",
    "{run_dir}/*.ckpt",
    "{run_dir}/lightning_logs/*/checkpoints/*.ckpt",
];
/// A file there may be a checkpoint, or only a part of one.
const OTHER_PLACES: [&str; 4] = [
    "{run_dir}/**/*.pt",
    "{run_dir}/**/*.pth",
    "{run_dir}/**/*.ckpt",
    "{run_dir}/**/*.safetensors",
];
const UNFINISHED_ENDINGS: [&str; 4] = ["tmp", "temp", "part", "partial"];
/// Workers that have run for longer should have saved, and too much would be lost if they have.
const LONGEST_UNSAVED: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Debug, Default)]
pub struct OnResume {
    pub words: Vec<String>,
    /// `--checkpoints`
    pub pattern: Option<String>,
    /// One of the script's arguments names the run directory.
    pub knows_run_dir: bool,
}

impl OnResume {
    /// There are none without a checkpoint.
    pub fn arguments(&self, run_dir: &Path, checkpoint: Option<&str>) -> Vec<OsString> {
        let Some(checkpoint) = checkpoint else { return Vec::new() };
        let values = [("run_dir", &*run_dir.to_string_lossy()), ("checkpoint", checkpoint)];
        self.words.iter().map(|word| fill(word, &values).into()).collect()
    }
}

/// The one that was written last comes first. Where times are equal, `step-10` is newer than `step-9`.
fn matching(patterns: &[&str], run_dir: &RunDir) -> Vec<PathBuf> {
    let own = run_dir.path().to_string_lossy();
    for pattern in patterns {
        // This node may remember that the place was missing, and a glob would believe it.
        let is_plain = |path: &&str| glob::Pattern::escape(path) == *path;
        let place = Path::new(pattern).ancestors().filter_map(Path::to_str).find(is_plain);
        let _ = names::exists(fill(place.unwrap_or_default(), &[("run_dir", &own)]).as_ref());
    }
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = patterns.iter().filter_map(|pattern| {
        glob::glob_with(&fill(pattern, &[("run_dir", &glob::Pattern::escape(&own))]), options).ok()
    });
    let is_candidate = |path: &PathBuf| {
        let ending = path.extension().unwrap_or_default();
        // A script may make the directory long before it saves.
        let is_bare = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        !UNFINISHED_ENDINGS.iter().any(|known| ending == *known)
            && !is_bare
            && *path != run_dir.checkpoints()
            && !path.starts_with(run_dir.submissions())
    };
    let dated = found.flatten().flatten().filter(is_candidate).filter_map(|path| {
        Some((path.metadata().ok()?.modified().ok()?, path.as_os_str().len(), path))
    });
    let mut dated = Vec::from_iter(dated);
    dated.sort();
    dated.dedup();
    dated.into_iter().rev().map(|(_, _, path)| path).collect()
}

/// What the record tells of the workers since the work was last finished.
#[derive(Default)]
struct EarlierWorkers {
    have_run: bool,
    had_a_checkpoint: bool,
    had_time_to_save: bool,
}

impl EarlierWorkers {
    fn read(run_dir: &RunDir) -> Result<Self> {
        let (mut earlier, mut started, mut time_is_up) = (Self::default(), None, None);
        for (time, _, event) in events::read(run_dir)? {
            match event {
                RunEvent::RunStarted { .. } => (started, time_is_up) = (None, None),
                RunEvent::RunEnded { outcome: RunOutcome::Finished, .. } => {
                    (earlier, started) = (Self::default(), None)
                }
                RunEvent::WorkersStarted { is_given_a_checkpoint, .. } => {
                    (earlier.have_run, started) = (true, Some(time));
                    earlier.had_a_checkpoint |= is_given_a_checkpoint;
                }
                RunEvent::Saved { .. } => earlier.had_a_checkpoint = true,
                RunEvent::TimeLimit { left, lead, .. } => {
                    // Slurm counts in whole seconds.
                    let usable = Duration::try_from_secs_f64(left - lead - 1.0).ok();
                    time_is_up = usable.and_then(|usable| time.checked_add(usable));
                }
                _ => {}
            }
            if let Some(started) = started {
                let is_long = time.duration_since(started).is_ok_and(|run| run > LONGEST_UNSAVED);
                earlier.had_time_to_save |= is_long || time_is_up.is_some_and(|up| time >= up);
            }
        }
        Ok(earlier)
    }
}

/// It waits for the disk, so it runs on a thread.
pub(super) struct Search {
    pub on_resume: OnResume,
    pub run_dir: RunDir,
    pub is_requeued: bool,
    pub allow_changes: bool,
}

impl Search {
    pub fn run(&self) -> Result<FoundCheckpoint> {
        let pattern = self.on_resume.pattern.as_deref();
        let candidates =
            matching(&pattern.map_or(USUAL_PLACES.to_vec(), |own| vec![own]), &self.run_dir);
        let mut warnings = Vec::new();
        for (at, path) in candidates.iter().enumerate() {
            match wholeness::doubt(path, &candidates[at + 1..]) {
                Some(why) => warnings.push(format!("passing over {}: {why}", path.display())),
                None => {
                    return Ok(FoundCheckpoint {
                        path: Some(path.to_string_lossy().into()),
                        warnings,
                    });
                }
            }
        }
        let earlier = EarlierWorkers::read(&self.run_dir)?;
        let place = pattern.map_or(self.run_dir.to_string(), String::from);
        let what = format!("--on-resume finds no whole checkpoint in {place}");
        let objection = warnings.first().cloned().or_else(|| self.sign_of_a_save(&earlier));
        if let Some(objection) = objection.clone().filter(|_| !self.allow_changes) {
            return Err(Error::input(format_args!("{what}, and will not start afresh")).note(objection).help(
                "say where the script saves, as in --checkpoints 'out/*.pt'; to start afresh, pass --allow-changes or use another --run-dir",
            ));
        }
        if earlier.have_run || objection.is_some() {
            warnings.push(format!("{what}, so the script starts afresh"));
        }
        Ok(FoundCheckpoint { path: None, warnings })
    }

    fn sign_of_a_save(&self, earlier: &EarlierWorkers) -> Option<String> {
        let OnResume { pattern, knows_run_dir, .. } = &self.on_resume;
        if earlier.had_a_checkpoint {
            return Some("the job has had one before".into());
        }
        if earlier.have_run
            && pattern.is_none()
            && let Some(path) = matching(&OTHER_PLACES, &self.run_dir).first()
        {
            return Some(format!("{} may be one", path.display()));
        }
        let is_known_place =
            pattern.is_some() || *knows_run_dir || self.run_dir.has_files_from_workers();
        (self.is_requeued && earlier.have_run && (earlier.had_time_to_save || !is_known_place))
            .then(|| "the script has run before this requeue, and may have saved elsewhere".into())
    }
}
