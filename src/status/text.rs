//! A status in words, for the terminal and for the page.

use std::time::{Duration, SystemTime};

use ddpl_shared::run_dir::kept::BestScore;
use ddpl_shared::text::{byte_size, inert, table};

use super::curves::{self, Curve};
use super::score::Score;
use super::{RunState, StatusReport, performance};
use crate::record::cluster_time::ClusterTime;
use crate::record::runs::{MemorySaveTimes, RunSummary, span};
use crate::source::snapshot::name_files;

const MAX_RUNS_SHOWN: usize = 10;
const MAX_NODES_SHOWN: usize = 4;
const MAX_SCORES_SHOWN: usize = 4;
/// It is counted in characters, each of two by four dots.
const PLOT_SIZE: [usize; 2] = [60, 8];
pub const RUN_HEADINGS: [&str; 6] = ["run", "started", "took", "nodes", "steps", "end"];

/// Shows a time to the minute, in UTC.
pub fn date(unix: f64) -> String {
    // The formatter ends with the year 9999.
    let since = Duration::try_from_secs_f64(unix.min(2e11)).unwrap_or_default();
    let text = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string();
    format!("{} UTC", text[..16].replace('T', " "))
}

/// Shows about four digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size == 0.0
            || (size < 1e9 && value.fract() == 0.0)
            || (1e3..1e9).contains(&size) =>
        {
            format!("{value:.0}")
        }
        size @ 1e-3..1e3 => format!("{value:.*}", (3.0 - size.log10().floor()) as usize),
        _ => format!("{value:.2e}"),
    }
}

pub fn describe_best(BestScore { rule, value, step }: &BestScore) -> String {
    format!("{} {} at step {step}", rule.name, number(*value))
}

pub(super) fn describe_gpu_hours(time: ClusterTime) -> Option<String> {
    let (used, kept) = time.gpu_hours.filter(|&hours| hours > 0.0).zip(time.gpu_hours_kept)?;
    Some(format!("{} GPU hours used, {} kept", number(used), number(kept)))
}

impl StatusReport {
    pub(super) fn headline(&self) -> String {
        let mut line = self.state.name();
        if let Some(job) = self.job_name() {
            line += &format!(", job {job}");
        }
        if let Some(detail) = &self.detail {
            line += &format!(" ({detail})");
        }
        line
    }

    /// Returns each fact with its label.
    pub(super) fn facts(&self) -> Vec<[String; 2]> {
        let joined =
            |parts: [Option<String>; 2]| Vec::from_iter(parts.into_iter().flatten()).join(", ");
        let step = self.step.map(|step| match self.total.filter(|&total| total > 0) {
            Some(total) => {
                format!("{step} of {total} ({}%)", u128::from(step) * 100 / u128::from(total))
            }
            None => step.to_string(),
        });
        let saved = self.saved_step.filter(|_| self.state != RunState::Finished);
        let rates =
            [(self.steps_per_s, "steps"), (self.metrics.get("images_per_s").copied(), "images")];
        let rates = rates.map(|(rate, unit)| Some(format!("{} {unit}/s", number(rate?))));
        let scores = self.curves.iter().filter(|curve| {
            matches!(Score::named(&curve.name), Some(Score::Loss | Score::Accuracy))
        });
        let scores = scores.map(|curve| format!("{} {}", curve.name, number(curve.latest)));
        let MemorySaveTimes { copies, pause_seconds, write_seconds } = self.memory_saves;
        let saves = (copies > 0).then(|| {
            let (pause, writing) = (number(pause_seconds / f64::from(copies)), span(write_seconds));
            format!("{copies} through memory, with a pause of {pause}s each; {writing} of writing in all")
        });
        let parent = self.parent.as_ref().map(|parent| format!("{}@{}", parent.name, parent.step));
        let at_least = if self.has_more_bytes { "at least " } else { "" };
        let size = self.bytes.map(|bytes| format!("{at_least}{}", byte_size(bytes)));
        let mut facts = vec![
            ["step".into(), joined([step, saved.map(|step| format!("last saved {step}"))])],
            ["speed".into(), joined(rates)],
            ["to go".into(), self.time_to_go().unwrap_or_default()],
            ["latest".into(), Vec::from_iter(scores.take(MAX_SCORES_SHOWN)).join(", ")],
            ["best".into(), self.best.as_ref().map(describe_best).unwrap_or_default()],
            ["from".into(), parent.unwrap_or_default()],
            ["size".into(), size.unwrap_or_default()],
            ["time".into(), self.time_spent().unwrap_or_default()],
            ["queue".into(), self.time_queued().unwrap_or_default()],
            ["GPU time".into(), describe_gpu_hours(self.cluster_time).unwrap_or_default()],
            ["saves".into(), saves.unwrap_or_default()],
        ];
        facts.retain(|[_, text]| !text.is_empty());
        facts.extend(performance::facts(&self.performance));
        if let Some(run) = self.runs.iter().rfind(|run| !run.changed_files.is_empty()) {
            let text = format!("before run {}: {}", run.run, name_files(&run.changed_files));
            facts.push(["changed".into(), text]);
        }
        if let Some((last, earlier)) = self.failed_commands.split_last() {
            let more =
                (!earlier.is_empty()).then(|| format!("; {} failed before it", earlier.len()));
            facts.push(["command".into(), format!("{last}{}", more.unwrap_or_default())]);
        }
        for bad in &self.bad_nodes {
            let label = if bad.excluded { "excluded" } else { "bad node" };
            facts.push([label.into(), format!("{}, in run {}: {}", bad.node, bad.run, bad.reason)]);
        }
        facts
    }

    fn time_to_go(&self) -> Option<String> {
        let (left, end) = (span(self.seconds_left?), date(self.now + self.seconds_left?));
        Some(match (self.state, self.requeues_left.unwrap_or(0)) {
            (RunState::Running, 0) => format!("{left}, until {end}"),
            (RunState::Running, count) => {
                format!("{left} and {count} requeue(s); {end} if the queue is empty")
            }
            (_, 0) => format!("{left}, once it runs"),
            (_, count) => format!("{left} and {count} more requeue(s), once it runs"),
        })
    }

    fn time_spent(&self) -> Option<String> {
        let all: f64 = self.seconds.values().sum();
        // A smaller share would be shown as 0.0%.
        let parts = self.seconds.iter().filter(|&(_, seconds)| seconds / all >= 5e-4);
        let parts = parts.map(|(on, spent)| format!("{:.1}% {}", 100.0 * spent / all, on.name()));
        (all > 0.0).then(|| format!("{}: {}", span(all), Vec::from_iter(parts).join(", ")))
    }

    fn time_queued(&self) -> Option<String> {
        let waited = self.cluster_time.queued_seconds.filter(|&seconds| seconds >= 1.0)?;
        let all = waited + self.seconds.values().sum::<f64>();
        Some(format!(
            "{} of waiting, {:.0}% of {} in all",
            span(waited),
            100.0 * waited / all,
            span(all)
        ))
    }

    pub(super) fn row(&self, run: &RunSummary) -> [String; 6] {
        let is_last = self.runs.last().is_some_and(|last| last.run == run.run);
        let mut end = match run.outcome {
            Some(outcome) => format!("{outcome:?}").to_lowercase(),
            None if is_last && self.state == RunState::Running => "running".into(),
            None => "killed".into(),
        };
        if run.restarts > 0 {
            end += &format!(", after {} restart(s)", run.restarts);
        }
        if let Some(cause) = &run.cause {
            end += &format!(": {cause}");
        }
        let nodes = match run.nodes.split_at_checked(MAX_NODES_SHOWN) {
            Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(","), rest.len()),
            _ => run.nodes.join(","),
        };
        let steps = run.steps.map(|steps| format!("{}-{}", steps.first, steps.last));
        let (started, took) = (date(run.started), span(run.seconds));
        [run.run.to_string(), started, took, nodes, steps.unwrap_or_default(), end]
    }

    /// Returns a heading and the message.
    pub(super) fn failure(&self) -> Option<(String, &str)> {
        let failure = self.last_failure.as_ref()?;
        let heading = format!("last failure, in run {} at {}", failure.run, date(failure.time));
        Some((heading, &failure.message))
    }
}

fn plot(curve: &Curve) -> String {
    let [columns, lines] = PLOT_SIZE;
    let mut cells = [[0_u8; PLOT_SIZE[0]]; PLOT_SIZE[1]];
    let dots = Vec::from_iter(
        curve
            .shares(curve.bounds())
            .map(|[x, y]| [x * (2 * columns - 1) as f64, (1.0 - y) * (4 * lines - 1) as f64]),
    );
    for pair in dots.windows(2) {
        let count =
            (0..2).map(|axis| (pair[1][axis] - pair[0][axis]).abs()).fold(1.0, f64::max).ceil();
        for along in (0..=count as usize).map(|at| at as f64 / count) {
            let [x, y] = [0, 1].map(|axis| {
                (pair[0][axis] + along * (pair[1][axis] - pair[0][axis])).round() as usize
            });
            // The order of the dots in Unicode's Braille.
            cells[(y / 4).min(lines - 1)][(x / 2).min(columns - 1)] |=
                1 << [[0, 1, 2, 6], [3, 4, 5, 7]][x % 2][y % 4];
        }
    }
    let [[first, last], [low, high]] = curve.bounds();
    let rows = cells.iter().enumerate().map(|(line, row)| {
        let label = match line {
            0 => number(high),
            _ if line == lines - 1 => number(low),
            _ => String::new(),
        };
        let braille = |dots: u8| char::from_u32(0x2800 + u32::from(dots)).filter(|_| dots > 0);
        let row = String::from_iter(row.map(|dots| braille(dots).unwrap_or(' ')));
        format!("{label:>9} │{}\n", row.trim_end())
    });
    let (first, last) = (format!("step {first:.0}"), format!("{last:.0}"));
    let (rows, room) = (String::from_iter(rows), columns.saturating_sub(first.len()));
    format!("{}\n{rows}{:11}{first}{last:>room$}\n", curve.name, "")
}

pub fn render(status: &StatusReport, has_colour: bool) -> String {
    let mut parts = vec![table(status.facts())];
    parts.push(status.findings.iter().map(|finding| format!("finding: {finding}\n")).collect());
    let hidden = status.runs.len().saturating_sub(MAX_RUNS_SHOWN);
    if !status.runs.is_empty() {
        let rows = status.runs[hidden..].iter().map(|run| status.row(run));
        let mut runs = table([RUN_HEADINGS.map(String::from)].into_iter().chain(rows).collect());
        if hidden > 0 {
            runs += &format!("(--json and --html have the {hidden} earlier runs)\n");
        }
        parts.push(runs);
    }
    if let Some((heading, message)) = status.failure() {
        parts.push(format!("{heading}:\n  {}\n", message.replace('\n', "\n  ")));
    }
    let long = status.curves.iter().filter(|curve| curve.points.len() > 1);
    parts.extend(curves::loss(long).map(plot));
    let colour = match status.state {
        RunState::Running | RunState::Finished => 32,
        RunState::Queued | RunState::Unfinished | RunState::Cancelled => 33,
        RunState::Failed | RunState::Killed => 31,
    };
    let (name, headline) = (inert(&status.run_dir), inert(&status.headline()));
    let headline = if has_colour { format!("\x1b[1;{colour}m{headline}\x1b[0m") } else { headline };
    let parts = parts.iter().filter(|part| !part.is_empty());
    let body = String::from_iter(parts.map(|part| format!("\n{}", inert(part))));
    format!("{name}: {headline}\n{body}")
}
