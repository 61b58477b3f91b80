//! The weights of a checkpoint, as in model.safetensors, for whoever has no config.

use std::io::Write;
use std::path::Path;

use ddpl_shared::error::{Context, Error, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::checkpoint::{self, CheckpointError, WEIGHTS};
use crate::data::mapped;
use crate::model::weights;

pub fn is_checkpoint(bytes: &[u8]) -> bool {
    let Ok((_, header)) = SafeTensors::read_metadata(bytes) else { return false };
    header.metadata().as_ref().is_some_and(|all| all.contains_key("ddpl_format"))
}

/// Fails if the checkpoint is damaged. It is mapped, so its size does not matter.
pub fn export_weights(path: &Path, out: &mut dyn Write) -> Result<()> {
    let bytes = mapped::map(path)?;
    let (file, header) = checkpoint::open((*bytes).as_ref()).map_err(|error| {
        let (CheckpointError::Damaged(why) | CheckpointError::Foreign(why)) = error;
        Error::input(format_args!("cannot use {}: {why}", path.display()))
    })?;
    let steps = header.position.step.to_le_bytes();
    let counter = TensorView::new(Dtype::I64, Vec::new(), &steps).or_failed("cannot count")?;
    let mut tensors = Vec::new();
    for (name, tensor) in file.iter() {
        let Some(name) = name.strip_prefix(WEIGHTS) else { continue };
        tensors.extend(weights::counter_beside(name).map(|name| (name, counter.clone())));
        tensors.push((name.to_owned(), tensor));
    }
    weights::write(tensors, [("format", "pt".into())], out).or_failed("cannot write the weights")
}
