//! Which experiment a run directory belongs to, so that two never merge by accident.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::past_work::PastWork;
use ddpl_shared::run_dir::{RunDir, files};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The version of the run directory as a whole.
const FORMAT: u32 = 1;
const MAX_DIFFERENCES_SHOWN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExperimentKind {
    Train,
    Run,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experiment {
    format: u32,
    pub kind: ExperimentKind,
    /// A config's dotted keys, or the command.
    identity: BTreeMap<String, Value>,
}

impl Experiment {
    pub fn new(kind: ExperimentKind, identity: BTreeMap<String, Value>) -> Self {
        Self { format: FORMAT, kind, identity }
    }

    pub fn identity(&self) -> &BTreeMap<String, Value> {
        &self.identity
    }

    /// Unlike `owner`, this also finds an experiment that has left no results.
    pub fn recorded(run_dir: &RunDir) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(run_dir.experiment()).ok()?).ok()
    }

    /// The experiment whose results are in the directory. One that left none, such as a first
    /// try with a mistake in it, has no hold on the directory.
    pub fn owner(run_dir: &RunDir) -> Result<Option<Self>> {
        let path = run_dir.experiment();
        let attempt = format!("cannot read {}", path.display());
        let Some(bytes) = files::read_if_present(&path).or_input(&attempt)? else {
            return Ok(None);
        };
        let value = serde_json::from_slice::<Value>(&bytes);
        if value.as_ref().is_ok_and(|value| value["format"].as_u64() > Some(FORMAT.into())) {
            return Err(Error::input(format_args!("{run_dir} was written by a newer ddpl"))
                .help("upgrade ddpl"));
        }
        let recorded = value.and_then(serde_json::from_value::<Self>);
        let has_results = match recorded {
            Ok(Self { kind: ExperimentKind::Train, .. }) => {
                run_dir.has_trained_weights()
                    || PastWork::read(run_dir)?.require_checkpoints(run_dir).is_err()
            }
            _ => run_dir.has_files_from_workers(),
        };
        let recorded = has_results.then_some(recorded).transpose().or_input(&attempt);
        recorded.map_err(|error| {
            error.help("remove it if you are sure that the directory is this experiment's")
        })
    }

    /// Whether the directory holds another experiment's results, which is an error unless allowed.
    pub fn replaces_another(&self, run_dir: &RunDir, allow_changes: bool) -> Result<bool> {
        let Some(owner) = Self::owner(run_dir)?.filter(|owner| owner != self) else {
            return Ok(false);
        };
        if allow_changes {
            return Ok(true);
        }
        let keys: BTreeSet<_> = owner.identity.keys().chain(self.identity.keys()).collect();
        let show = |value: Option<&Value>| value.map_or("not set".into(), Value::to_string);
        let differences = keys.into_iter().filter_map(|key| {
            let (was, is) = (owner.identity.get(key), self.identity.get(key));
            (was != is).then(|| format!("`{key}` was {}, and is now {}", show(was), show(is)))
        });
        let error = Error::input(format_args!("{run_dir} holds a different experiment"));
        Err(differences
            .take(MAX_DIFFERENCES_SHOWN)
            .fold(error, Error::note)
            .help("use another --run-dir, or --name in ddpl submit, for a new experiment, or pass --allow-changes to go on with this one"))
    }

    /// The caller must hold the claim.
    pub fn record(&self, run_dir: &RunDir, durable: bool) -> std::io::Result<()> {
        let (path, text) = (run_dir.experiment(), format!("{:#}\n", serde_json::json!(self)));
        if durable { files::publish(&path, text.as_bytes()) } else { std::fs::write(&path, text) }
    }
}
