//! A status in words, for the terminal and for the page.

use std::time::{Duration, SystemTime};

use ddpl_shared::text::{inert, table};

use super::curves::{self, Curve};
use super::score::Score;
use super::{RunState, StatusReport, performance};
use crate::record::runs::{MemorySaveTimes, RunSummary, span};
use crate::source::snapshot::name_files;

const MAX_RUNS_SHOWN: usize = 10;
const MAX_NODES_SHOWN: usize = 4;
/// In characters, of two by four dots.
const PLOT_SIZE: [usize; 2] = [60, 8];
pub const RUN_HEADINGS: [&str; 6] = ["run", "started", "took", "nodes", "steps", "end"];

/// To the minute, in UTC.
pub fn date(unix: f64) -> String {
    // The formatter ends with the year 9999.
    let since = Duration::try_from_secs_f64(unix.min(2e11)).unwrap_or_default();
    let text = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string();
    format!("{} UTC", text[..16].replace('T', " "))
}

/// With about four digits.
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

impl StatusReport {
    pub(super) fn headline(&self) -> String {
        let job = self.job_name().into_iter().map(|job| format!(", job {job}"));
        let detail = self.detail.iter().map(|detail| format!(" ({detail})"));
        job.chain(detail).fold(self.state.name(), |line, part| line + &part)
    }

    /// Each is a label and its text.
    pub(super) fn facts(&self) -> Vec<[String; 2]> {
        let joined =
            |parts: &[Option<String>]| Vec::from_iter(parts.iter().flatten().cloned()).join(", ");
        let step = self.step.map(|step| match self.total.filter(|&total| total > 0) {
            Some(total) => {
                format!("{step} of {total} ({}%)", u128::from(step) * 100 / u128::from(total))
            }
            None => step.to_string(),
        });
        let saved = self
            .saved_step
            .filter(|_| self.state != RunState::Finished)
            .map(|it| format!("last saved {it}"));
        let rate =
            |value: Option<f64>, unit| value.map(|value| format!("{} {unit}/s", number(value)));
        let left = self.seconds_left.map(|left| match (self.state, self.requeues_left) {
            (RunState::Running, None | Some(0)) => {
                format!("{}, until {}", span(left), date(self.now + left))
            }
            (RunState::Running, Some(count)) => {
                format!(
                    "{} and {count} requeue(s); {} if the queue is empty",
                    span(left),
                    date(self.now + left)
                )
            }
            (_, Some(count @ 1..)) => {
                format!("{} and {count} more requeue(s), once it runs", span(left))
            }
            _ => format!("{}, once it runs", span(left)),
        });
        let scores = self
            .curves
            .iter()
            .filter(|curve| {
                matches!(Score::named(&curve.name), Some(Score::Loss | Score::Accuracy))
            })
            .take(4);
        let scores =
            Vec::from_iter(scores.map(|it| Some(format!("{} {}", it.name, number(it.latest)))));
        let all: f64 = self.seconds.values().sum();
        let shares = self.seconds.iter().filter(|&(_, seconds)| seconds / all >= 5e-4);
        let shares = Vec::from_iter(
            shares.map(|(on, it)| Some(format!("{:.1}% {}", 100.0 * it / all, on.name()))),
        );
        let MemorySaveTimes { copies, pause_seconds, write_seconds } = self.memory_saves;
        let saves = (copies > 0).then(|| {
            let (pause, writing) = (number(pause_seconds / f64::from(copies)), span(write_seconds));
            format!("{copies} through memory, with a pause of {pause}s each; {writing} of writing in all")
        });
        [
            ("step", joined(&[step, saved])),
            (
                "speed",
                joined(&[
                    rate(self.steps_per_s, "steps"),
                    rate(self.metrics.get("images_per_s").copied(), "images"),
                ]),
            ),
            ("to go", left.unwrap_or_default()),
            ("latest", joined(&scores)),
            (
                "time",
                if all > 0.0 {
                    format!("{}: {}", span(all), joined(&shares))
                } else {
                    String::new()
                },
            ),
            ("saves", saves.unwrap_or_default()),
        ]
        .into_iter()
        .filter_map(|(label, text)| (!text.is_empty()).then(|| [label.into(), text]))
        .chain(performance::facts(&self.performance))
        .chain(self.runs.iter().rfind(|run| !run.changed_files.is_empty()).map(|run| {
            [
                "changed".into(),
                format!("before run {}: {}", run.run, name_files(&run.changed_files)),
            ]
        }))
        .chain(self.bad_nodes.iter().map(|it| {
            let label = if it.excluded { "excluded" } else { "bad node" };
            [label.into(), format!("{}, in run {}: {}", it.node, it.run, it.reason)]
        }))
        .collect()
    }

    pub(super) fn row(&self, run: &RunSummary) -> [String; 6] {
        let is_last = self.runs.last().is_some_and(|last| last.run == run.run);
        let end = match run.outcome {
            Some(outcome) => format!("{outcome:?}").to_lowercase(),
            None if is_last && self.state == RunState::Running => "running".into(),
            None => "killed".into(),
        };
        let cause = run.cause.iter().map(|cause| format!(": {cause}"));
        let restarts = (run.restarts > 0).then(|| format!(", after {} restart(s)", run.restarts));
        let nodes = match run.nodes.split_at_checked(MAX_NODES_SHOWN) {
            Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(","), rest.len()),
            _ => run.nodes.join(","),
        };
        [
            run.run.to_string(),
            date(run.started),
            span(run.seconds),
            nodes,
            run.steps.map(|it| format!("{}-{}", it.first, it.last)).unwrap_or_default(),
            restarts.into_iter().chain(cause).fold(end, |line, part| line + &part),
        ]
    }

    /// A heading and the message.
    pub(super) fn failure(&self) -> Option<(String, &str)> {
        let failure = self.last_failure.as_ref()?;
        Some((
            format!("last failure, in run {} at {}", failure.run, date(failure.time)),
            &failure.message,
        ))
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
        let label = [(0, high), (lines - 1, low)]
            .into_iter()
            .find(|it| it.0 == line)
            .map(|it| number(it.1));
        let dots = row
            .iter()
            .map(|&it| char::from_u32(0x2800 + u32::from(it)).filter(|_| it > 0).unwrap_or(' '));
        format!("{:>9} │{}\n", label.unwrap_or_default(), String::from_iter(dots).trim_end())
    });
    let (first, last) = (format!("step {first:.0}"), format!("{last:.0}"));
    let (rows, room) = (String::from_iter(rows), columns.saturating_sub(first.len()));
    format!("{}\n{rows}{:11}{first}{last:>room$}\n", curve.name, "")
}

pub fn render(status: &StatusReport, has_colour: bool) -> String {
    let mut parts = vec![table(status.facts())];
    parts.push(status.findings.iter().map(|it| format!("finding: {it}\n")).collect());
    let hidden = status.runs.len().saturating_sub(MAX_RUNS_SHOWN);
    if !status.runs.is_empty() {
        let rows = status.runs[hidden..].iter().map(|run| status.row(run));
        let note =
            (hidden > 0).then(|| format!("(--json and --html have the {hidden} earlier runs)\n"));
        parts.push(
            table([RUN_HEADINGS.map(String::from)].into_iter().chain(rows).collect())
                + &note.unwrap_or_default(),
        );
    }
    parts.extend(
        status
            .failure()
            .map(|(heading, message)| format!("{heading}:\n  {}\n", message.replace('\n', "\n  "))),
    );
    let long = status.curves.iter().filter(|curve| curve.points.len() > 1);
    parts.extend(curves::loss(long).map(plot));
    let colour = match status.state {
        RunState::Running | RunState::Finished => 32,
        RunState::Queued | RunState::Unfinished | RunState::Cancelled => 33,
        RunState::Failed | RunState::Killed => 31,
    };
    let (name, headline) = (inert(&status.run_dir), inert(&status.headline()));
    let headline = if has_colour { format!("\x1b[1;{colour}m{headline}\x1b[0m") } else { headline };
    parts.retain(|part| !part.is_empty());
    parts
        .iter()
        .fold(format!("{name}: {headline}\n"), |text, part| format!("{text}\n{}", inert(part)))
}
