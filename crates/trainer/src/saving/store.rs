//! Rank 0's files in the run directory: checkpoints and the final weights.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::checkpoints::{CheckpointSeries, ListedCheckpoint, Publisher};
use ddpl_shared::run_dir::past_work::PastWork;
use ddpl_shared::run_dir::{self, RunDir};
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};

use super::checkpoint::{Checkpoint, CheckpointError};
use super::divergence::require_finite;
use crate::config::Config;
use crate::model::{Model, weights};
use crate::worker::TrainError;

/// The outer error says that a state is not fit to be saved, and the inner that it could not be written.
pub type SaveResult<T = ()> = Result<Result<T>, TrainError>;

#[derive(Clone, Copy)]
pub struct CheckpointStore<'a> {
    pub run_dir: &'a RunDir,
    /// The claim under which this run may write.
    pub run_number: u32,
    pub config: &'a Config,
    pub model: &'a Model,
}

/// About the weights that did best on the test set.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    /// The accuracy, or else minus the loss.
    pub merit: f32,
    /// The test set's fingerprint.
    pub data: u32,
}

impl CheckpointStore<'_> {
    fn series(&self) -> CheckpointSeries {
        CheckpointSeries::of_trainer(self.run_dir, self.config.train.keep_checkpoints)
    }

    pub fn newest(&self) -> Result<Option<Checkpoint>> {
        let series = self.series();
        let found =
            series.list().or_failed(format_args!("cannot list {}", series.directory.display()))?;
        for ListedCheckpoint { path, .. } in found.iter().rev() {
            let shown = path.display();
            let bytes = run_dir::names::await_path(path).and_then(|()| fs::read(path));
            let bytes = bytes.or_failed(format_args!("cannot read {shown}"))?;
            match Checkpoint::decode(&bytes, self.model, &self.config.optimizer) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(CheckpointError::Damaged(why)) => {
                    eprintln!("warning: skipping the damaged checkpoint {shown}: {why}")
                }
                Err(CheckpointError::Foreign(why)) => {
                    return Err(Error::input(format_args!("cannot resume from {shown}: {why}"))
                        .help("use the config and the ddpl that wrote it, or start afresh with another --run-dir"));
                }
            }
        }
        if found.is_empty() {
            return Ok(None);
        }
        Err(Error::input(format_args!(
            "every checkpoint in {} is damaged",
            self.run_dir.checkpoints().display()
        ))
        .help("restore one, or start afresh with another --run-dir"))
    }

    pub fn save(&self, checkpoint: &Checkpoint) -> SaveResult {
        let Checkpoint { position, state } = checkpoint;
        require_finite(self.model, &state.weights, "", position.step)?;
        for moment in &state.moments {
            require_finite(self.model, moment, "the optimiser's state of ", position.step)?;
        }
        Ok(self.write(checkpoint))
    }

    fn write(&self, checkpoint: &Checkpoint) -> Result<()> {
        let step = checkpoint.position.step;
        let series = self.series();
        let publisher = Publisher { run_dir: self.run_dir.clone(), run: self.run_number };
        let path = series.path(step, 0);
        let write = |out: &mut dyn Write| checkpoint.write(self.model, &self.config.optimizer, out);
        let warning = run_dir::files::stage_synced(&path, write)
            .and_then(|staged| series.publish(&staged.into_temp_path(), step, &publisher))
            .or_failed(format_args!("cannot write {}", path.display()))?;
        if let Some(warning) = warning {
            eprintln!("warning: {warning}");
        }
        Ok(())
    }

    /// Leaves the file alone if it already holds these weights.
    pub fn save_weights(&self, flat: &[f32], step: u64) -> Result<PathBuf> {
        let write = |out: &mut dyn Write| {
            weights::write(self.model.state_dict(flat, step), [("format", "pt".into())], out)
        };
        let path = self.run_dir.model();
        let mut bytes = Vec::new();
        if !fs::read(&path).is_ok_and(|present| write(&mut bytes).is_ok() && present == bytes) {
            self.keep_weights_unless_before(step)?;
            self.publish(path.clone(), write)?;
        }
        Ok(path)
    }

    /// After a purge of their checkpoint, the final weights may be further on than this run.
    fn keep_weights_unless_before(&self, step: u64) -> Result<()> {
        let path = self.run_dir.model();
        if !path.exists()
            || PastWork::read(self.run_dir)?.finished.is_some_and(|finished| finished < step)
        {
            return Ok(());
        }
        eprintln!("warning: the earlier final weights are now in {}", self.keep(&path)?.display());
        Ok(())
    }

    /// Copies a file that this run is about to replace.
    pub fn keep(&self, path: &Path) -> Result<PathBuf> {
        let kept = self.run_dir.replaced(self.run_number, path);
        self.publish(kept.clone(), |out| io::copy(&mut fs::File::open(path)?, out).map(drop))?;
        Ok(kept)
    }

    pub fn save_best(&self, flat: &[f32], best: Best) -> Result<()> {
        let metadata = [("format", "pt".into()), ("best", serde_json::json!(best).to_string())];
        let tensors = self.model.state_dict(flat, best.step);
        self.publish(self.run_dir.best_model(), |out| weights::write(tensors, metadata, out))
    }

    /// Reads what the best weights say of themselves, unless their file is missing or damaged.
    pub fn best(&self) -> Option<Best> {
        let bytes = fs::read(self.run_dir.best_model()).ok()?;
        let (_, header) = SafeTensors::read_metadata(&bytes).ok()?;
        serde_json::from_str(header.metadata().as_ref()?.get("best")?).ok()
    }

    /// A run whose directory another job has taken over has no reason to go on.
    pub fn is_lost(&self) -> bool {
        run_dir::claim::is_lost(self.run_dir, self.run_number).unwrap_or(false)
    }

    pub fn publish(
        &self,
        path: PathBuf,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        run_dir::files::publish_if(&path, write, || {
            run_dir::claim::check(self.run_dir, self.run_number)
        })
        .or_failed(format_args!("cannot write {}", path.display()))
    }
}
