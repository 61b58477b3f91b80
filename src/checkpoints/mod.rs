//! A run's checkpoints, whoever has written them: listing, choosing, branching and exporting.

pub mod branch;
pub mod choice;
pub mod cleaning;
pub mod export;
pub mod manifest;
pub mod tensor_file;
pub mod usage;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use ddpl_shared::error::{Context, Result};
use ddpl_shared::run_dir::checkpoints::{CheckpointSeries, ListedCheckpoint};
use ddpl_shared::run_dir::kept::{BestScore, Mark, Marks};
use ddpl_shared::run_dir::{RunDir, files, names};
use serde::{Deserialize, Serialize};

use self::tensor_file::TensorFile;

const SERIES: &str = "series-";
/// Those of `ddpl.Checkpoints` and the Lightning callback, for a directory with no record of them.
const USUAL_SUFFIXES: [&str; 2] = [".pt", ".ckpt"];

/// `kept/series-*`: where ddpl has published checkpoints that a script had written.
#[derive(Serialize, Deserialize)]
struct SeriesRecord {
    format: u32,
    /// It is relative if it is inside the run directory.
    directory: PathBuf,
    suffix: String,
}

pub fn record_series(run_dir: &RunDir, series: &CheckpointSeries) -> io::Result<()> {
    let directory = series.directory.strip_prefix(run_dir.path()).unwrap_or(&series.directory);
    let suffix = series.suffix.to_string_lossy().into();
    let record =
        serde_json::to_vec(&SeriesRecord { format: 1, directory: directory.into(), suffix })?;
    let path = run_dir.kept().join(format!("{SERIES}{:08x}", crc32c::crc32c(&record)));
    if path.exists() { Ok(()) } else { files::replace(&path, &record) }
}

fn series_records(run_dir: &RunDir) -> io::Result<Vec<PathBuf>> {
    let mut names = names::list(&run_dir.kept())?;
    names.retain(|name| name.as_encoded_bytes().starts_with(SERIES.as_bytes()));
    Ok(names.iter().map(|name| run_dir.kept().join(name)).collect())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Writer {
    Resume,
    Trainer,
    /// It has had ddpl publish the file or directory.
    Script,
    /// Only the name is that of a checkpoint.
    Unknown,
}

/// All that was saved of one step. There are several parts if a script saves a step twice, or has
/// several series.
#[derive(Clone)]
pub struct Checkpoint {
    pub step: u64,
    pub parts: Vec<ListedCheckpoint>,
    /// The last part of the first series.
    pub path: PathBuf,
    /// The parts that ddpl has published for a script.
    recorded: Vec<PathBuf>,
    pub reasons_to_keep: Vec<Mark>,
}

impl Checkpoint {
    pub fn is(&self, mark: Mark) -> bool {
        self.reasons_to_keep.contains(&mark)
    }

    pub fn writer(&self) -> Writer {
        let is_trainers = |file: TensorFile| file.metadata.get("ddpl_format").is_some();
        if self.recorded.contains(&self.path) {
            Writer::Script
        } else if manifest::read(&self.path).is_ok() {
            Writer::Resume
        } else if TensorFile::open(&self.path).is_ok_and(is_trainers) {
            Writer::Trainer
        } else {
            Writer::Unknown
        }
    }
}

fn all_series(run_dir: &RunDir) -> io::Result<Vec<(CheckpointSeries, bool)>> {
    let of_script = |directory: &Path, suffix: &str| CheckpointSeries {
        directory: run_dir.path().join(directory),
        suffix: suffix.into(),
        keep: 0,
        numbers_repeats: false,
    };
    let mut all = Vec::new();
    for path in series_records(run_dir)? {
        let record = files::read_if_present(&path)?.unwrap_or_default();
        if let Ok(SeriesRecord { directory, suffix, .. }) = serde_json::from_slice(&record) {
            all.push((of_script(&directory, &suffix), true));
        }
    }
    all.sort_by_key(|(series, _)| series.path(0, 0));
    let own = [CheckpointSeries::of_resume(run_dir, 0), CheckpointSeries::of_trainer(run_dir, 0)];
    let usual = USUAL_SUFFIXES.map(|suffix| of_script("checkpoints".as_ref(), suffix));
    let is_new =
        |new: &CheckpointSeries| all.iter().all(|(old, _)| old.path(0, 0) != new.path(0, 0));
    let (own, usual) = (own.into_iter().filter(is_new), usual.into_iter().filter(is_new));
    let unrecorded = |series| (series, false);
    let (own, usual) = (Vec::from_iter(own.map(unrecorded)), Vec::from_iter(usual.map(unrecorded)));
    Ok(own.into_iter().chain(all).chain(usual).collect())
}

/// The oldest comes first.
pub fn list(run_dir: &RunDir) -> Result<Vec<Checkpoint>> {
    let attempt = format!("cannot list the checkpoints of {run_dir}");
    let mut by_step = BTreeMap::new();
    for (series, is_recorded) in all_series(run_dir).or_input(&attempt)? {
        for part in series.list().or_input(&attempt)?.into_iter().rev() {
            let (step, path) = (part.step, part.path.clone());
            let (parts, recorded, reasons_to_keep) = Default::default();
            let new = Checkpoint { step, parts, path, recorded, reasons_to_keep };
            let checkpoint = by_step.entry(step).or_insert(new);
            checkpoint.recorded.extend(is_recorded.then(|| part.path.clone()));
            checkpoint.parts.push(part);
        }
    }
    let marks = Marks::read(run_dir).or_input(&attempt)?;
    let best = marks.best_among(by_step.keys().copied());
    for checkpoint in by_step.values_mut() {
        checkpoint.reasons_to_keep = marks.reasons_to_keep(checkpoint.step, best);
    }
    Ok(by_step.into_values().collect())
}

/// It costs a run that has no marks one call.
pub fn best_score(run_dir: &RunDir) -> Option<BestScore> {
    run_dir.kept().metadata().ok()?;
    let all = list(run_dir).ok()?;
    BestScore::read(run_dir, all.iter().find(|checkpoint| checkpoint.is(Mark::Best))?.step)
}
