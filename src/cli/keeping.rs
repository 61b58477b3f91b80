//! The launch options that say what becomes of checkpoints.

use std::path::PathBuf;

use ddpl_shared::config::Section;
use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::kept::{KeepRules, ScoreRule};

use super::options::short_hash;
use crate::status::score::Score;

/// These are lines for the shell.
pub const COMMAND_FLAGS: [&str; 2] = ["--on-checkpoint", "--on-end"];

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Checkpoints")]
pub struct KeepFlags {
    /// How many of the newest checkpoints to keep [default: 3]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    keep: Option<u64>,

    /// Also save at each multiple of so many steps, and keep those milestones
    #[arg(long, value_name = "STEPS", value_parser = parse_count)]
    keep_every: Option<u64>,

    /// Also save when this logged value is the lowest so far, or with :max the highest, and keep the best
    #[arg(long, value_name = "NAME[:max]", value_parser = parse_score)]
    keep_best: Option<ScoreRule>,

    /// Start from a checkpoint of another run: its newest, or RUN@STEP, or RUN@best
    #[arg(long, value_name = "RUN[@STEP]")]
    pub from: Option<String>,

    /// A shell command to run once for each milestone, with {checkpoint} and {step} filled in
    #[arg(long, value_name = "COMMAND")]
    pub on_checkpoint: Option<String>,

    /// A shell command to run once when the work is over, with {outcome} and {run_dir} filled in
    #[arg(long, value_name = "COMMAND")]
    pub on_end: Option<String>,
}

fn parse_count(text: &str) -> Result<u64, String> {
    let count = text.replace('_', "").parse().ok().filter(|&count| count > 0);
    count.ok_or("expected a whole number from 1 up".into())
}

fn parse_score(text: &str) -> Result<ScoreRule, String> {
    let (name, is_max) = match text.rsplit_once(':') {
        Some((name, "max")) => (name, true),
        Some((name, "min")) => (name, false),
        Some(_) => return Err("expected NAME, NAME:min or NAME:max".into()),
        None if Score::named(text).is_some_and(Score::is_more_better) => {
            return Err(format!("that would keep the lowest; write {text}:max for the highest"));
        }
        None => (text, false),
    };
    let rule = ScoreRule { name: name.into(), is_max };
    (!name.is_empty()).then_some(rule).ok_or("expected the name of a logged value".into())
}

impl KeepFlags {
    pub fn names() -> Vec<String> {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("keep"));
        command.get_arguments().map(|flag| flag.get_id().to_string()).collect()
    }

    /// Fills in what no flag gave.
    pub fn or_config(self, launch: &Section) -> Result<Self> {
        let count = |key| launch.optional(key, |field| field.parsed(parse_count));
        let text = |key| launch.optional(key, |field| field.parsed(|text| Ok(text.to_owned())));
        Ok(Self {
            keep: self.keep.or(count("keep")?),
            keep_every: self.keep_every.or(count("keep_every")?),
            keep_best: self
                .keep_best
                .or(launch.optional("keep_best", |field| field.parsed(parse_score))?),
            from: self.from.or(text("from")?),
            on_checkpoint: self.on_checkpoint.or(text("on_checkpoint")?),
            on_end: self.on_end.or(text("on_end")?),
        })
    }

    pub fn check(&self) -> Result<()> {
        if self.on_checkpoint.is_some() && self.keep_every.is_none() {
            return Err(Error::input(
                "--on-checkpoint runs for each milestone, and there are none",
            )
            .help("add --keep-every STEPS"));
        }
        Ok(())
    }

    pub fn rules(&self) -> KeepRules {
        let newest = self.keep.map(|count| count.min(u32::MAX.into()) as usize);
        KeepRules { newest, every: self.keep_every, best: self.keep_best.clone() }
    }

    /// A branch's default directory must not be that of the same command without `--from`.
    pub fn default_run_dir(&self, plain: PathBuf) -> PathBuf {
        let suffix = self.from.clone().map(|from| format!("-from-{}", short_hash(&[from])));
        let mut path = plain.into_os_string();
        path.push(suffix.unwrap_or_default());
        path.into()
    }
}
