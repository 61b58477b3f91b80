//! sbatch's options: the user's, and those that ddpl adds where the user gave none.

use std::ops::RangeInclusive;

use ddpl_shared::config::Section;
use ddpl_shared::error::{Error, Result};
use ddpl_shared::text::duration;
use serde::{Deserialize, Serialize};

use crate::cluster::slurm::options::minutes;

const SHORT_NAMES: [(&str, &str); 16] = [
    ("-a", "array"),
    ("-b", "begin"),
    ("-c", "cpus-per-task"),
    ("-d", "dependency"),
    ("-D", "chdir"),
    ("-e", "error"),
    ("-G", "gpus"),
    ("-H", "hold"),
    ("-J", "job-name"),
    ("-N", "nodes"),
    ("-n", "ntasks"),
    ("-o", "output"),
    ("-Q", "quiet"),
    ("-t", "time"),
    ("-W", "wait"),
    ("--tasks-per-node", "ntasks-per-node"),
];
/// In minutes. In a shorter job, Slurm's signal could come before ddpl's own stop.
const SHORTEST_SIGNALLED: u32 = 10;
/// For nodes from which ddpl cannot ask for the time limit.
const WARNING_SIGNAL: &str = "USR1@60";

/// A flag such as `--time` or `-N`, and its value. As in sbatch, a later one wins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SbatchOptions(Vec<(String, Option<String>)>);

/// What the command itself means for the options.
pub struct JobNeeds<'a> {
    pub name: &'a str,
    pub output: &'a str,
    pub nodes: Option<RangeInclusive<usize>>,
    pub has_own_lead: bool,
    /// Then Slurm must not requeue it either, after a preemption or a node's failure.
    pub forbids_requeue: bool,
}

impl SbatchOptions {
    pub fn add_words(&mut self, words: impl IntoIterator<Item = String>) -> Result<()> {
        let first = self.0.len();
        for word in words {
            match (word.split_once('='), self.0[first..].last_mut()) {
                (Some((flag, value)), _) if word.starts_with("--") => {
                    self.0.push((flag.into(), Some(value.into())))
                }
                _ if word.starts_with("--") => self.0.push((word, None)),
                _ if word.starts_with('-') && word.is_char_boundary(2) => self.0.push((
                    word[..2].into(),
                    Some(word[2..].to_owned()).filter(|value| !value.is_empty()),
                )),
                (_, Some((_, value @ None))) => *value = Some(word),
                _ => {
                    return Err(Error::input(format_args!("`{word}` is no option of sbatch"))
                        .help("put -- before train or run, and commas between the values of a --sweep"));
                }
            }
        }
        Ok(())
    }

    /// From a config's `[slurm]`, but for `setup`.
    pub fn add_table(&mut self, table: &Section) -> Result<()> {
        for (key, field) in table.fields().filter(|(key, _)| *key != "setup") {
            let flag = format!("--{}", key.replace('_', "-"));
            match field.as_boolean() {
                Some(false) if key == "requeue" => self.0.push(("--no-requeue".into(), None)),
                Some(is_given) => self.0.extend(is_given.then_some((flag, None))),
                None => self.0.push((flag, Some(field.parsed(|text| Ok(text.into()))?))),
            }
        }
        Ok(())
    }

    fn is(flag: &str, name: &str) -> bool {
        flag.strip_prefix("--") == Some(name) || SHORT_NAMES.contains(&(flag, name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(flag, _)| Self::is(flag, name))
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(flag, _)| Self::is(flag, name))?.1.as_deref()
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(flag, _)| !Self::is(flag, name));
    }

    pub fn set(&mut self, name: &str, value: String) {
        self.remove(name);
        self.0.push((format!("--{name}"), Some(value)));
    }

    /// The indices of an array such as `1-9:2,12%4`.
    pub fn array_indices(&self) -> impl Iterator<Item = u32> {
        let list = self.value("array").and_then(|array| array.split('%').next());
        let ranges = list.unwrap_or_default().split(',').filter_map(|range| {
            let (range, step) = range.split_once(':').unwrap_or((range, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(
                (first.parse().ok()?..=last.parse().ok()?)
                    .step_by(step.parse::<usize>().ok()?.max(1)),
            )
        });
        ranges.flatten()
    }

    /// It goes first, so that one of the user's wins even if it is abbreviated.
    pub fn add_default(&mut self, name: &str, value: String) {
        self.0.insert(0, (format!("--{name}"), Some(value)));
    }

    /// Spells a time such as `90m` as Slurm wants it, and deals with options that ddpl cannot pass on.
    pub fn normalise(&mut self) -> Result<()> {
        if self.has("wait") {
            return Err(Error::input("ddpl submit does not wait for its job")
                .help("use ddpl status --watch"));
        }
        // It would keep the job's id from ddpl.
        self.remove("quiet");
        let is_time = |flag: &str| Self::is(flag, "time") || Self::is(flag, "time-min");
        for (_, value) in self.0.iter_mut().filter(|(flag, _)| is_time(flag)) {
            let with_unit = value.as_deref().filter(|text| !text.contains(':'));
            if let Some(Ok(time)) = with_unit.map(duration::parse) {
                *value = Some(time.as_secs().div_ceil(60).to_string());
            }
        }
        Ok(())
    }

    /// The shortest limit that a run may get. ddpl chooses none that is too short for a signal.
    pub fn shortest_limit(&self) -> Option<u32> {
        ["time-min", "time"].into_iter().find_map(|name| minutes(self.value(name)?))
    }

    fn has_room_for_signal(&self) -> bool {
        self.shortest_limit() >= Some(SHORTEST_SIGNALLED)
    }

    /// For a job that is submitted again, perhaps with a shorter limit than ddpl's signal was for.
    pub fn drop_early_signal(&mut self) {
        if self.value("signal") == Some(WARNING_SIGNAL) && !self.has_room_for_signal() {
            self.remove("signal");
        }
    }

    pub fn complete(&mut self, needs: &JobNeeds) -> Result<()> {
        self.normalise()?;
        let count = self.value("nodes").and_then(|count| count.parse().ok());
        if let Some((count, _)) =
            count.zip(needs.nodes.as_ref()).filter(|(count, nodes)| !nodes.contains(count))
        {
            return Err(Error::input(format_args!(
                "the job would have {count} node(s), which --nnodes does not allow"
            ))
            .help("leave one of the two out"));
        }
        let is_signalled = self.has_room_for_signal() && !needs.has_own_lead;
        let nodes = needs.nodes.as_ref().map(|nodes| format!("{}-{}", nodes.start(), nodes.end()));
        let text = |text: &str| Some(Some(text.to_owned()));
        let defaults = [
            ("job-name", text(needs.name)),
            ("output", text(needs.output)),
            ("open-mode", text("append")),
            ("requeue", (!self.has("no-requeue") && !needs.forbids_requeue).then_some(None)),
            ("no-requeue", (!self.has("requeue") && needs.forbids_requeue).then_some(None)),
            ("nodes", nodes.map(Some)),
            ("no-kill", needs.may_shrink().then_some(None)),
            ("signal", text(WARNING_SIGNAL).filter(|_| is_signalled)),
        ];
        let missing = defaults.into_iter().filter(|(name, _)| !self.has(name));
        let added =
            Vec::from_iter(missing.filter_map(|(name, value)| Some((format!("--{name}"), value?))));
        self.0.extend(added);
        Ok(())
    }

    /// Each as one word, with its value passed through `quote`.
    pub fn words(&self, quote: impl Fn(&str) -> String) -> Vec<String> {
        let word = |(flag, value): &(String, Option<String>)| match value {
            Some(value) if flag.starts_with("--") => format!("{flag}={}", quote(value)),
            Some(value) => format!("{flag}{}", quote(value)),
            None => flag.clone(),
        };
        self.0.iter().map(word).collect()
    }
}

impl JobNeeds<'_> {
    pub fn may_shrink(&self) -> bool {
        self.nodes.as_ref().is_some_and(|nodes| nodes.start() < nodes.end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_of_ten_minutes_or_more_gets_the_warning_signal() {
        for (given, signal) in [
            ("", None),
            ("-t 2h", Some("USR1@60")),
            ("-t 1-12", Some("USR1@60")),
            ("-t 9:00", None),
            ("-t 2h --time-min 5m", None),
            ("-t 2h --time-min=auto", Some("USR1@60")),
            ("--signal=TERM@9 -t1-00:00:00", Some("TERM@9")),
        ] {
            let mut options = SbatchOptions::default();
            options.add_words(given.split_whitespace().map(String::from)).unwrap();
            let (nodes, has_own_lead, forbids_requeue) = Default::default();
            let needs = JobNeeds { name: "n", output: "o", nodes, has_own_lead, forbids_requeue };
            options.complete(&needs).unwrap();
            assert_eq!(options.value("signal"), signal, "{given}");
            assert!(!given.contains("2h") || options.value("time") == Some("120"));
        }
    }
}
