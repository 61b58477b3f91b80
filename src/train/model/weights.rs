//! Flat buffers to and from safetensors, under PyTorch's names and layouts.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{Model, Parameter};
use crate::error::{Context, Result};

// Floats are written to files and sockets as they lie in memory.
const _: () = assert!(cfg!(target_endian = "little"));

/// Name to shape and values, in PyTorch's layout.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

impl Parameter {
    /// For each value in PyTorch's order, where it is in the flat buffer.
    fn positions(&self) -> impl Iterator<Item = usize> {
        let (pixels, channels) = (self.receptive.pixels(), self.receptive.channels);
        let outputs = self.range.clone().step_by(self.receptive.size());
        outputs.flat_map(move |start| {
            (start..start + channels)
                .flat_map(move |first| (0..pixels).map(move |pixel| first + pixel * channels))
        })
    }
}

impl Model {
    /// Cuts a buffer laid out like the parameters into tensors called `name(parameter)`.
    pub fn to_tensors(&self, flat: &[f32], name: impl Fn(&str) -> String) -> Tensors {
        let tensor = |parameter: &Parameter| {
            (parameter.shape.clone(), parameter.positions().map(|at| flat[at]).collect())
        };
        self.parameters.iter().map(|parameter| (name(&parameter.name), tensor(parameter))).collect()
    }

    /// The reverse of [`Self::to_tensors`].
    pub fn gather(
        &self,
        file: &SafeTensors,
        name: impl Fn(&str) -> String,
    ) -> Result<Vec<f32>, String> {
        let mut flat = vec![0.0; self.parameter_count()];
        for parameter in &self.parameters {
            let name = name(&parameter.name);
            let tensor = file.tensor(&name).map_err(|_| format!("it has no tensor `{name}`"))?;
            if tensor.shape() != parameter.shape {
                return Err(format!(
                    "`{name}` has the shape {:?}, and the model needs {:?}",
                    tensor.shape(),
                    parameter.shape
                ));
            }
            let values = floats(&tensor)
                .ok_or_else(|| format!("`{name}` holds {}, not floats", tensor.dtype()))?;
            if !values.iter().all(|value| value.is_finite()) {
                return Err(format!("`{name}` has values that are not finite"));
            }
            parameter.positions().zip(values).for_each(|(at, value)| flat[at] = value);
        }
        Ok(flat)
    }

    /// The contents of `model.safetensors`.
    pub fn encode_weights(&self, flat: &[f32]) -> Result<Vec<u8>> {
        // One metadata key only: their order is random, and equal weights must give equal files.
        encode(&self.to_tensors(flat, str::to_owned), [("format", "pt".into())])
    }

    pub fn read_weights(&self, path: &Path) -> Result<Vec<f32>> {
        let help = "write it with safetensors.torch.save_file(model.state_dict(), path), from the matching nn.Sequential";
        let shown = path.display();
        let bytes =
            fs::read(path).or_input(format_args!("cannot read the starting weights {shown}"))?;
        let file = SafeTensors::deserialize(&bytes)
            .or_input(format_args!("{shown} is not a whole safetensors file"))
            .map_err(|error| error.help(help))?;
        let unused = file
            .names()
            .into_iter()
            .filter(|name| self.parameters.iter().all(|parameter| parameter.name != *name))
            .min();
        match (self.gather(&file, str::to_owned), unused) {
            (Ok(flat), None) => Ok(flat),
            (Ok(_), Some(unused)) => Err(format!("the model has no place for `{unused}`")),
            (Err(why), Some(unused)) => {
                Err(format!("{why}, and the model has no place for `{unused}`"))
            }
            (Err(why), None) => Err(why),
        }
        .or_input(format_args!("the starting weights {shown} do not fit the model"))
        .map_err(|error| error.help(help))
    }
}

pub fn encode<const N: usize>(tensors: &Tensors, metadata: [(&str, String); N]) -> Result<Vec<u8>> {
    let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)));
    let views = tensors.iter().map(|(name, (shape, values))| {
        Ok((name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?))
    });
    views
        .collect::<Result<Vec<_>, _>>()
        .and_then(|views| safetensors::serialize(views, Some(metadata)))
        .or_failed("cannot encode tensors")
}

fn floats(tensor: &TensorView) -> Option<Vec<f32>> {
    fn decode<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().map(|&bytes| value(bytes)).collect()
    }
    Some(match tensor.dtype() {
        Dtype::F32 => decode(tensor.data(), f32::from_le_bytes),
        Dtype::F64 => decode(tensor.data(), |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::F16 => decode(tensor.data(), |bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::BF16 => decode(tensor.data(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ => return None,
    })
}
