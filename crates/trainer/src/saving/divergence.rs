//! Finding values that are not finite, which must never be saved.

use crate::model::Model;
use crate::worker::TrainError;

/// `flat` is laid out like the parameters. `whose` goes before a parameter's name.
pub fn require_finite(
    model: &Model,
    flat: &[f32],
    whose: &str,
    step: u64,
) -> Result<(), TrainError> {
    let mut parameters = model.parameters_in(flat.len()).iter();
    let is_finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    match parameters.find(|parameter| !is_finite(&flat[parameter.range.clone()])) {
        Some(found) => Err(TrainError::Diverged { step, what: format!("{whose}`{}`", found.name) }),
        None => Ok(()),
    }
}
