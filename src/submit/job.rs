//! What is submitted. `submit` makes one, and `resume` reads it back from `job.json`.

use serde::{Deserialize, Serialize};

use super::options::SbatchOptions;

pub const FORMAT: u32 = 1;
/// In an argument of an array's command, this stands for the element's index.
pub const INDEX: &str = "%a";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub format: u32,
    pub options: SbatchOptions,
    /// So many jobs are queued, one after another.
    pub chain: u32,
    /// It runs a copy of the source.
    pub is_frozen: bool,
    /// The job chooses the `--time-min` of its later runs. That of the first is among the options.
    #[serde(default)]
    pub is_time_min_auto: bool,
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Launch(JobLaunch),
    /// The lines below the directives, of a script that the user has edited or that has no `job.json`.
    Script(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobLaunch {
    pub directory: String,
    pub setup: Vec<String>,
    /// The binary's path.
    pub ddpl: String,
    /// It goes on without a node that is lost, so srun must not end the others' tasks.
    pub may_shrink: bool,
    pub is_chained: bool,
    pub commands: JobCommands,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobCommands {
    One(JobCommand),
    /// There is one for each element of the array.
    Sweep(Vec<JobCommand>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobCommand {
    pub arguments: Vec<Word>,
    pub run_dir: Word,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Word {
    Text(String),
    /// The element's index goes between these parts.
    AroundIndex(Vec<String>),
}

impl Word {
    pub fn with_index(word: &str) -> Self {
        if word.contains(INDEX) {
            Self::AroundIndex(word.split(INDEX).map(String::from).collect())
        } else {
            Self::Text(word.into())
        }
    }
}
