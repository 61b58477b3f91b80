//! The checkpoint format. See docs/reference/formats.md.

use std::collections::BTreeMap;
use std::io::{self, Write};

use safetensors::{SafeTensors, View};
use serde::{Deserialize, Serialize};

use crate::backend::{LossScaler, TrainingState};
use crate::config::Optimizer;
use crate::model::{Model, weights};

const FORMAT: u32 = 1;
/// The names of the weights begin so.
pub const WEIGHTS: &str = "model.";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub step: u64,
    /// Samples seen so far, over all epochs.
    pub samples: u64,
    /// The fingerprint of the training set that those samples are from.
    pub data: u32,
}

/// All of a checkpoint that is not a tensor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CheckpointHeader {
    #[serde(flatten)]
    pub position: Position,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scaler: Option<LossScaler>,
}

#[derive(Debug, PartialEq)]
pub struct Checkpoint {
    pub position: Position,
    pub state: TrainingState,
}

#[derive(Debug, PartialEq)]
pub enum CheckpointError {
    /// An older checkpoint may do instead.
    Damaged(String),
    /// Whole, but not for this ddpl or this config.
    Foreign(String),
}

fn weight_name(parameter: &str) -> String {
    format!("{WEIGHTS}{parameter}")
}

fn moment_name(moment: &str) -> impl Fn(&str) -> String {
    move |parameter| format!("optimizer.{parameter}.{moment}")
}

/// The tensors must be in the order of their names.
fn checksum<'a, V: View + 'a>(
    position: &str,
    tensors: impl Iterator<Item = (&'a str, &'a V)>,
) -> String {
    let sum = tensors.fold(crc32c::crc32c(position.as_bytes()), |sum, (name, tensor)| {
        let sum = crc32c::crc32c_append(sum, name.as_bytes());
        let sum = (tensor.shape().iter())
            .fold(sum, |sum, &size| crc32c::crc32c_append(sum, &(size as u64).to_le_bytes()));
        crc32c::crc32c_append(sum, &tensor.data())
    });
    format!("{sum:08x}")
}

/// Checks that it is whole.
pub fn open(bytes: &[u8]) -> Result<(SafeTensors<'_>, CheckpointHeader), CheckpointError> {
    let damaged = |why: &dyn std::fmt::Display| CheckpointError::Damaged(why.to_string());
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(|why| damaged(&why))?;
    let file = SafeTensors::deserialize(bytes).map_err(|why| damaged(&why))?;
    let field = |key| {
        header
            .metadata()
            .as_ref()
            .and_then(|all| all.get(key))
            .ok_or_else(|| damaged(&format!("it has no `{key}`")))
    };
    match field("ddpl_format")?.parse() {
        Ok(FORMAT) => {}
        Ok(newer @ FORMAT..) => {
            return Err(CheckpointError::Foreign(format!(
                "it has format {newer}, from a newer ddpl"
            )));
        }
        _ => return Err(damaged(&"its format version is unreadable")),
    }
    let position = field("position")?;
    let tensors = file.iter().collect::<BTreeMap<_, _>>();
    if *field("crc32c")? != checksum(position, tensors.iter().map(|(name, view)| (*name, view))) {
        return Err(damaged(&"its checksum does not match"));
    }
    let header = serde_json::from_str(position).map_err(|why| damaged(&why))?;
    Ok((file, header))
}

impl Checkpoint {
    pub fn header(&self) -> CheckpointHeader {
        CheckpointHeader { position: self.position, scaler: self.state.scaler }
    }

    pub fn write(
        &self,
        model: &Model,
        optimizer: &Optimizer,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut tensors = model.to_tensors(&self.state.weights, weight_name);
        for (moment, values) in optimizer.moment_names().iter().zip(&self.state.moments) {
            tensors.extend(model.to_tensors(values, moment_name(moment)));
        }
        let position = serde_json::json!(self.header()).to_string();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        let sum = checksum(&position, tensors.iter().map(|(name, view)| (name.as_str(), view)));
        weights::write(
            tensors,
            [("ddpl_format", FORMAT.to_string()), ("position", position), ("crc32c", sum)],
            out,
        )
    }

    pub fn decode(
        bytes: &[u8],
        model: &Model,
        optimizer: &Optimizer,
    ) -> Result<Self, CheckpointError> {
        let (file, CheckpointHeader { position, scaler }) = open(bytes)?;
        let moments = optimizer
            .moment_names()
            .iter()
            .map(|moment| model.gather(&file, model.trainable, moment_name(moment)));
        let state = model.gather(&file, model.parameter_count(), weight_name).and_then(|weights| {
            Ok(TrainingState { weights, moments: moments.collect::<Result<_, _>>()?, scaler })
        });
        let state = state.map_err(CheckpointError::Foreign)?;
        let trained = model.parameters_in(model.trainable).len();
        if file.len() != model.parameters.len() + trained * state.moments.len() {
            return Err(CheckpointError::Foreign("it has more layers than the model".into()));
        }
        Ok(Self { position, state })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Layer;
    use crate::model::{OutputSpec, Shape};

    #[test]
    fn no_cut_or_flipped_bit_is_read_as_other_values() {
        let layers = [Layer::BatchNorm, Layer::Flatten, Layer::linear(2)];
        let model = Model::of_layers(
            &layers,
            Shape { height: 2, width: 1, channels: 2 },
            OutputSpec::Classes(2),
        )
        .unwrap();
        let optimizer =
            Optimizer::AdamW { lr: 0.1, betas: [0.9, 0.99], eps: 1e-8, weight_decay: 0.0 };
        let state = TrainingState {
            weights: model.random_weights(0),
            moments: [1, 2].map(|seed| model.random_weights(seed)[..model.trainable].into()).into(),
            scaler: Some(LossScaler { scale: 512.0, good_steps: 3, skipped: 7 }),
        };
        let checkpoint =
            Checkpoint { position: Position { step: 12, samples: 340, data: 5 }, state };
        let mut bytes = Vec::new();
        checkpoint.write(&model, &optimizer, &mut bytes).unwrap();
        assert_eq!(Checkpoint::decode(&bytes, &model, &optimizer).as_ref(), Ok(&checkpoint));
        for at in 0..bytes.len() {
            assert!(matches!(
                Checkpoint::decode(&bytes[..at], &model, &optimizer),
                Err(CheckpointError::Damaged(_))
            ));
            for bit in 0..8 {
                let mut flipped = bytes.clone();
                flipped[at] ^= 1 << bit;
                assert!(
                    Checkpoint::decode(&flipped, &model, &optimizer)
                        .ok()
                        .is_none_or(|read| read == checkpoint),
                    "byte {at}, bit {bit}"
                );
            }
        }
    }
}
