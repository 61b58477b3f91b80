//! One sample's loss. Each function adds to the totals, and leaves `weight` times its gradient.

use crate::backend::{Totals, best_guess};

pub fn cross_entropy(
    scores: &[f32],
    label: usize,
    smoothing: f32,
    weight: f32,
    dy: &mut [f32],
    totals: &mut Totals,
) {
    let classes = scores.len();
    let guess = best_guess(scores);
    for (dy, score) in dy.iter_mut().zip(scores) {
        *dy = (score - scores[guess]).exp();
    }
    let sum = dy.iter().sum::<f32>();
    let spread = smoothing / classes as f32;
    let mut loss = sum.ln();
    for (class, dy) in dy.iter_mut().enumerate() {
        let target = f32::from(class == label) * (1.0 - smoothing) + spread;
        *dy = (*dy / sum - target) * weight;
        loss += target * (scores[guess] - scores[class]);
    }
    let is_ahead = |&class: &usize| (scores[class], label) > (scores[label], class);
    totals.loss += f64::from(loss);
    totals.correct += u64::from(guess == label);
    totals.top5 += u64::from((0..classes).filter(is_ahead).count() < 5);
}

pub fn squared_error(
    outputs: &[f32],
    targets: &[f32],
    weight: f32,
    dy: &mut [f32],
    totals: &mut Totals,
) {
    let share = (outputs.len() as f32).recip();
    for ((output, target), dy) in outputs.iter().zip(targets).zip(dy) {
        let error = output - target;
        *dy = 2.0 * error * share * weight;
        totals.loss += f64::from(error * error * share);
    }
}
