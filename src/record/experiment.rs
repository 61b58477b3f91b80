//! Which experiment a run directory belongs to, so that two never merge by accident.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::past_work::PastWork;
use ddpl_shared::run_dir::{RunDir, files, names};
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

/// Takes `--lr 0.1`, `--lr=0.1` and `lr=0.1` for settings, and numbers any other word.
fn of_command(words: &[&str]) -> BTreeMap<String, Value> {
    let is_flag = |word: &str| word.starts_with('-') && word.parse::<f64>().is_err();
    // Base64 ends in `=`, and a line for a shell has spaces.
    let is_setting = |(name, value): &(&str, &str)| {
        (name.starts_with('-') || !value.trim_matches('=').is_empty()) && !name.contains([' ', '?'])
    };
    let (mut words, mut settings, mut operands) = (words.iter().peekable(), BTreeMap::new(), 0);
    while let Some(word) = words.next() {
        let (name, value) = match word.split_once('=').filter(is_setting) {
            Some((name, value)) => (name.into(), value),
            None if is_flag(word) => {
                (word.to_string(), *words.next_if(|next| !is_flag(next)).unwrap_or(&"yes"))
            }
            None => {
                let name =
                    if operands == 0 { "program".into() } else { format!("argument {operands}") };
                operands += 1;
                (name, *word)
            }
        };
        let earlier = settings.get(&name).and_then(Value::as_str).map(|text| format!("{text} "));
        settings.insert(name, Value::from(earlier.unwrap_or_default() + value));
    }
    settings
}

/// In a job, an error goes to a file that others may read, and an argument may be a secret.
fn may_show(value: Option<&Value>) -> bool {
    let is_short_number = |text: &str| text.len() <= 8 && text.parse::<f64>().is_ok();
    value.and_then(Value::as_str).is_none_or(is_short_number)
        || io::stderr().is_terminal()
        || std::env::var_os("SLURM_JOB_ID").is_none()
}

impl Experiment {
    pub fn new(kind: ExperimentKind, identity: BTreeMap<String, Value>) -> Self {
        Self { format: FORMAT, kind, identity }
    }

    pub fn identity(&self) -> &BTreeMap<String, Value> {
        &self.identity
    }

    pub fn command(&self) -> Option<Vec<&str>> {
        let words = self.identity.get("command").filter(|_| self.kind == ExperimentKind::Run)?;
        Some(words.as_array()?.iter().filter_map(Value::as_str).collect())
    }

    /// A config's keys, or what a command's arguments set.
    pub fn settings(&self) -> BTreeMap<String, Value> {
        self.command().map_or_else(|| self.identity.clone(), |words| of_command(&words))
    }

    pub fn has_program_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|experiment| {
            let words = experiment.command()?;
            words.into_iter().find(|word| *word != "-m")?.rsplit('/').next()
        });
        own == others
    }

    /// Another user may not read the record, and goes by the trainer's files.
    pub fn kind_in(run_dir: &RunDir) -> Result<Option<ExperimentKind>> {
        let opened = std::fs::File::open(run_dir.experiment());
        if !opened.is_err_and(|why| why.kind() == io::ErrorKind::PermissionDenied) {
            return Ok(Self::owner(run_dir)?.map(|owner| owner.kind));
        }
        let saved = names::list(&run_dir.checkpoints()).unwrap_or_default();
        let is_trainers =
            saved.iter().any(|name| name.as_encoded_bytes().ends_with(b".safetensors"));
        Ok(Some(if is_trainers { ExperimentKind::Train } else { ExperimentKind::Run }))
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
        let if_sure = |error: Error| {
            error.help("remove it if you are sure that the directory is this experiment's")
        };
        let bytes = files::read_if_present(&path);
        if bytes.as_ref().is_err_and(|why| why.kind() == io::ErrorKind::PermissionDenied) {
            return Err(Error::input(format_args!("{run_dir} is another user's")).help(
                format_args!(
                    "use another --run-dir; with --from {run_dir}, it goes on from their checkpoint"
                ),
            ));
        }
        let Some(bytes) = bytes.or_input(&attempt).map_err(if_sure)? else {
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
            _ => run_dir.has_files_from_workers() || PastWork::read(run_dir)?.may_have_saved(),
        };
        has_results.then_some(recorded).transpose().or_input(&attempt).map_err(if_sure)
    }

    /// Whether the directory holds another experiment's results, which is an error unless allowed.
    pub fn replaces_another(&self, run_dir: &RunDir, allow_changes: bool) -> Result<bool> {
        let Some(owner) = Self::owner(run_dir)?.filter(|owner| owner != self) else {
            return Ok(false);
        };
        if allow_changes {
            return Ok(true);
        }
        let (old, new) = (owner.settings(), self.settings());
        let show = |value: Option<&Value>| value.map_or("not set".into(), Value::to_string);
        let differences =
            BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter().filter_map(|key| {
                let (was, is) = (old.get(key), new.get(key));
                (was != is).then(|| {
                    if may_show(was) && may_show(is) {
                        format!("`{key}` was {}, and is now {}", show(was), show(is))
                    } else {
                        format!("`{key}` differs from that in {}", run_dir.experiment().display())
                    }
                })
            });
        let mut differences = Vec::from_iter(differences);
        if differences.is_empty() {
            differences.push("its arguments were in another order or spelling".into());
        }
        Err(refusal(run_dir, differences))
    }

    /// The caller must hold the claim.
    pub fn record(&self, run_dir: &RunDir, durable: bool) -> io::Result<()> {
        let (path, text) = (run_dir.experiment(), format!("{:#}\n", serde_json::json!(self)));
        let write = if durable { files::publish_private } else { files::write_private };
        write(&path, text.as_bytes())
    }
}

pub fn refusal(run_dir: &RunDir, differences: Vec<String>) -> Error {
    let error = Error::input(format_args!("{run_dir} holds a different experiment"));
    let error = differences.into_iter().take(MAX_DIFFERENCES_SHOWN).fold(error, Error::note);
    error.help("use another --run-dir, or --name in ddpl submit, for a new experiment, or pass --allow-changes to go on with this one")
}
