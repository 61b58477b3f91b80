//! The learning rate, as a function of the step alone. The formulas are PyTorch's.

use std::f64::consts::PI;

use crate::backend::power;
use crate::config::{Decay, Length, Schedule};

pub struct Rates<'a> {
    peak: f64,
    decay: &'a Decay,
    warmup_steps: u64,
    last_step: u64,
}

impl<'a> Rates<'a> {
    pub fn new(peak: f64, schedule: &'a Schedule, steps_per_epoch: u64, last_step: u64) -> Self {
        let warmup_steps = match schedule.warmup() {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => epochs * steps_per_epoch,
        };
        Self { peak, decay: &schedule.decay, warmup_steps, last_step }
    }

    /// Steps are counted from 1, and epochs from 0.
    pub fn at(&self, step: u64, epoch: u64) -> f64 {
        let Self { peak, warmup_steps, .. } = *self;
        let [done, all] =
            [step - 1, self.last_step].map(|steps| steps.saturating_sub(warmup_steps) as f64);
        let rate = match *self.decay {
            Decay::Constant => peak,
            Decay::Step { step_size, ref milestones, gamma } => {
                let passed = milestones.iter().filter(|&&milestone| milestone <= epoch).count();
                peak * power(gamma, step_size.map_or(passed as u64, |size| epoch / size))
            }
            Decay::Cosine { eta_min } => half_cosine(peak, eta_min, done, all),
            Decay::OneCycle { pct_start, div_factor, final_div_factor } => {
                let first = peak / div_factor;
                let top = pct_start * all - 1.0;
                if done <= top {
                    half_cosine(first, peak, done, top)
                } else {
                    half_cosine(peak, first / final_div_factor, done - top, all - 1.0 - top)
                }
            }
        };
        if step < warmup_steps { rate * step as f64 / warmup_steps as f64 } else { rate }
    }
}

fn half_cosine(from: f64, to: f64, done: f64, all: f64) -> f64 {
    if all > 0.0 { to + (from - to) * (1.0 + (PI * done / all).cos()) / 2.0 } else { from }
}
