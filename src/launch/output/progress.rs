//! Rank 0's progress: a bar on a terminal, and timed lines in a batch log.

use std::time::{Duration, Instant};

use ddpl_shared::channel::Metrics;
use ddpl_shared::text::duration::brief;

use super::Output;

const BAR_WIDTH: usize = 20;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
/// Lines come often at first, to show that the job is alive, and then thin out.
const LINE_INTERVALS: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));

#[derive(Default)]
pub struct ProgressDisplay {
    total: Option<u64>,
    /// This run's first report, from which the speed is measured.
    first: Option<(Instant, u64)>,
    next_update: Option<Instant>,
    loss: Option<f64>,
    images_per_s: Option<f64>,
}

impl ProgressDisplay {
    pub fn set_total(&mut self, total: Option<u64>) {
        self.total = total;
    }

    /// Returns the total, and the steps a second so far.
    pub fn pace(&self, now: Instant, step: u64) -> (Option<u64>, Option<f64>) {
        let moved = self.first.filter(|&(_, from)| step > from);
        (self.total, moved.map(|(since, from)| (step - from) as f64 / (now - since).as_secs_f64()))
    }

    /// Steps go back to the last checkpoint.
    pub fn restart(&mut self) {
        (self.first, self.next_update) = (None, None);
    }

    pub fn note(&mut self, values: &Metrics) {
        self.loss = values.get("loss").and_then(|loss| loss.as_f64()).or(self.loss);
        self.images_per_s =
            values.get("images_per_s").and_then(|speed| speed.as_f64()).or(self.images_per_s);
    }

    pub fn step(&mut self, now: Instant, step: u64, output: &mut Output) {
        let (since, from) = *self.first.get_or_insert((now, step));
        let interval = if output.is_terminal() {
            REDRAW_INTERVAL
        } else {
            ((now - since) / 2).clamp(LINE_INTERVALS.0, LINE_INTERVALS.1)
        };
        if now < *self.next_update.get_or_insert(now + interval) {
            return;
        }
        self.next_update = Some(now + interval);
        let text = self.describe(step, (now - since).as_secs_f64() / (step - from) as f64);
        match self.total {
            _ if !output.is_terminal() => output.say(&text),
            Some(total) => {
                let filled =
                    ((step as f64 / total as f64 * BAR_WIDTH as f64) as usize).min(BAR_WIDTH);
                output.console.show_own_bar(format!("[{:BAR_WIDTH$}] {text}", "=".repeat(filled)));
            }
            None => output.console.show_own_bar(text),
        }
    }

    fn describe(&self, step: u64, seconds_per_step: f64) -> String {
        let left = self.total.and_then(|total| {
            Duration::try_from_secs_f64(total.saturating_sub(step) as f64 * seconds_per_step).ok()
        });
        let parts = [
            self.total.map(|total| format!("/{total}")),
            self.loss.map(|loss| format!(", loss {loss:.4}")),
            self.images_per_s.map(|speed| format!(", {speed:.0} images/s")),
            left.map(|left| format!(", {} left", brief(left))),
        ];
        parts.into_iter().flatten().fold(format!("step {step}"), |text, part| text + &part)
    }
}
