//! Means over all ranks, and how they are logged and printed.

use ddpl_shared::channel::Metrics;
use ddpl_shared::error::Error;
use ddpl_shared::run_dir::kept::{KeepRules, ScoreRule};
use serde_json::json;

use crate::backend::Totals;
use crate::collective::Collective;
use crate::model::OutputSpec;
use crate::worker::TrainError;

const SCORES: [&str; 3] = ["loss", "accuracy", "top5"];

/// Fails if `--keep-best` names what the trainer never logs.
pub fn check_score(keep: &KeepRules) -> ddpl_shared::error::Result<()> {
    let Some(ScoreRule { name, .. }) = &keep.best else { return Ok(()) };
    if SCORES.contains(&name.strip_prefix("test_").unwrap_or(name)) {
        return Ok(());
    }
    Err(Error::input(format_args!(
        "--keep-best names `{name}`, which is no score of the built-in trainer"
    ))
    .help("choose test_loss, test_accuracy:max or test_top5:max"))
}

#[derive(Clone, Copy)]
pub struct Score {
    pub loss: f32,
    /// Each is absent where it would say nothing: both in regression, and top-5 with five classes
    /// or fewer.
    pub accuracy: Option<f32>,
    pub top5: Option<f32>,
}

impl Score {
    pub fn gather<G>(
        totals: Totals,
        goal: OutputSpec,
        collective: &mut dyn Collective<Gradients = G>,
    ) -> Result<Self, TrainError> {
        let Totals { loss, correct, top5, samples, .. } = totals;
        let mut sums = [loss as f32, correct as f32, top5 as f32, samples as f32];
        collective.sum(&mut sums)?;
        let [loss, accuracy, top5, _] = sums.map(|sum| sum / sums[3]);
        let has_more_than = |few| matches!(goal, OutputSpec::Classes(classes) if classes > few);
        Ok(Self {
            loss,
            accuracy: has_more_than(0).then_some(accuracy),
            top5: has_more_than(5).then_some(top5),
        })
    }

    /// More is better.
    pub fn merit(self) -> f32 {
        self.accuracy.unwrap_or(-self.loss)
    }

    pub fn log(self, prefix: &str, values: &mut Metrics) {
        for (key, value) in
            [("loss", Some(self.loss)), ("accuracy", self.accuracy), ("top5", self.top5)]
        {
            if let Some(value) = value {
                log(values, &format!("{prefix}{key}"), value);
            }
        }
    }

    pub fn describe_test(self) -> String {
        let mut text = format!("test loss {:.4}", self.loss);
        for (name, share) in [("test accuracy", self.accuracy), ("top-5", self.top5)] {
            if let Some(share) = share {
                text += &format!(", {name} {:.2}%", 100.0 * share);
            }
        }
        text
    }
}

/// Goes through text, since widening to an f64 would add digits that the value does not have.
pub fn log(values: &mut Metrics, key: &str, value: f32) {
    values.insert(key.into(), json!(value.to_string().parse::<f64>().ok()));
}
