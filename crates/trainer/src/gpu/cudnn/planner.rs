//! Choosing one of cuDNN's engines for each pass of a convolution.

use std::collections::BTreeMap;
use std::time::Duration;

use ddpl_shared::error::{Error, ErrorKind};

use super::engine::{Engine, HEURISTICS};
use super::plan::Operands;
use super::{Convolution, Dnn, Pass, Plan};
use crate::config::Precision;
use crate::worker::TrainError;

/// Fixed, so that the choice of engine does not depend on how much memory happens to be free.
const MAX_WORKSPACE_BYTES: usize = 1 << 30;
const MAX_TIMED_ENGINES: usize = 16;

/// The name of the fastest engine for each pass that was timed, by [`key`].
pub type Choices = BTreeMap<String, String>;

/// How to choose for a pass that has no engine in the [`Choices`].
#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    /// Without timing, and so the same in every process.
    FirstDeterministic,
    /// f32 is not timed, so that its bits do not depend on a clock.
    FastestDeterministic,
    Fastest,
}

pub struct Planner {
    search: Search,
    pub choices: Choices,
    /// Whether an earlier choice could not be used.
    pub has_dropped_a_choice: bool,
}

/// Timings hold for one kind of GPU, and names for one version of cuDNN. Run directories store it.
fn key(dnn: Dnn, convolution: &Convolution, pass: Pass) -> String {
    format!(
        "sm_{} cuDNN {}: {pass} of {convolution}",
        dnn.stream.device.capability, dnn.cudnn.version
    )
}

impl Default for Planner {
    fn default() -> Self {
        Self::new(Search::FirstDeterministic, Choices::new())
    }
}

impl Planner {
    pub fn new(search: Search, choices: Choices) -> Self {
        Self { search, choices, has_dropped_a_choice: false }
    }

    /// Trial runs overwrite the pass's result.
    pub fn plan(
        &mut self,
        dnn: Dnn,
        convolution: &Convolution,
        pass: Pass,
        operands: Operands,
    ) -> Result<Plan, TrainError> {
        let Convolution { samples, input, precision, .. } = *convolution;
        let graph = convolution.graph(dnn, pass)?;
        let key = key(dnn, convolution, pass);
        let mut trials = Trials { dnn, operands, refusal: None };
        let mut groups = Vec::new();
        for heuristic in HEURISTICS {
            let suggested = Engine::suggested(dnn, &graph, heuristic);
            let mut engines = trials.unless_refused(suggested)?.unwrap_or_default();
            engines
                .retain(|engine| engine.is_acceptable(precision, self.search != Search::Fastest));
            engines.sort_by_key(|engine| !engine.uses_tensor_cores());
            groups.push(engines);
        }
        if let Some(name) = self.choices.get(&key) {
            let same = groups
                .iter()
                .flatten()
                .filter(|engine| engine.name().is_ok_and(|offered| offered == *name));
            match trials.best(same, false)? {
                Some((plan, _)) => return Ok(plan),
                None => self.has_dropped_a_choice = true,
            }
        }
        let is_timed = match self.search {
            Search::FirstDeterministic => false,
            Search::FastestDeterministic => precision != Precision::F32,
            Search::Fastest => true,
        };
        for engines in &groups {
            if let Some((plan, engine)) = trials.best(engines.iter(), is_timed)? {
                if is_timed {
                    self.choices.insert(key, engine.name()?);
                }
                return Ok(plan);
            }
        }
        Err(Error::input(format_args!(
            "cuDNN has no way to convolve {samples} images of {input} in {precision}"
        ))
        .note(trials.refusal.map_or_else(|| dnn.cudnn.origin.clone(), |error| error.text()))
        .help("try a lower `train.batch_size`, another `train.precision`, or `train.deterministic = false`")
        .into())
    }
}

/// A heuristic may refuse a convolution, and an engine that it suggests may refuse it too, even as
/// late as its first run.
struct Trials {
    dnn: Dnn,
    operands: Operands,
    refusal: Option<Error>,
}

impl Trials {
    fn unless_refused<T>(
        &mut self,
        result: Result<T, impl Into<TrainError>>,
    ) -> Result<Option<T>, TrainError> {
        match result.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(TrainError::Cause(error)) if error.kind == ErrorKind::Failed => {
                self.refusal = Some(error);
                Ok(None)
            }
            // Running out of memory must not change the choice.
            Err(error) => Err(error),
        }
    }

    /// The fastest of the engines that run, or else the first.
    fn best<'a>(
        &mut self,
        engines: impl Iterator<Item = &'a Engine>,
        is_timed: bool,
    ) -> Result<Option<(Plan, &'a Engine)>, TrainError> {
        let stream = self.dnn.stream;
        let mut best = None;
        let mut shortest = Duration::MAX;
        let mut timed = 0;
        for engine in engines {
            let plan = self.unless_refused(Plan::new(self.dnn, engine))?;
            let Some(plan) = plan.filter(|plan| plan.workspace_bytes <= MAX_WORKSPACE_BYTES) else {
                continue;
            };
            let workspace = stream.device.allocate(plan.workspace_bytes)?;
            let trial = match plan.run(self.operands, workspace) {
                Ok(()) if is_timed => plan.time(self.operands, workspace, shortest),
                Ok(()) => Ok(Duration::ZERO),
                Err(error) => Err(error.into()),
            };
            stream.finish("a trial of a convolution")?;
            stream.device.free(workspace)?;
            let Some(time) = self.unless_refused(trial)? else { continue };
            if time < shortest {
                best = Some((plan, engine));
                shortest = time;
            }
            timed += 1;
            if !is_timed || timed == MAX_TIMED_ENGINES {
                break;
            }
        }
        Ok(best)
    }
}
