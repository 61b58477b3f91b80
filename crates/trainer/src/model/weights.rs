//! Flat buffers to and from safetensors, under PyTorch's names and layouts.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use ddpl_shared::config::expand_path;
use ddpl_shared::error::{Context, Error, Result};
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors, View};
use serde_json::{Map, json};

use super::{Model, Parameter};
use crate::config::Config;

// Floats are written to files and sockets as they lie in memory.
const _: () = assert!(cfg!(target_endian = "little"));

/// PyTorch keeps this beside a batch norm's statistics, and does not use it.
const COUNTER: &str = "num_batches_tracked";

/// Put into PyTorch's layout only as it is written, which spares a copy of the whole model.
pub enum StoredTensor<'a> {
    Part(&'a Parameter, &'a [f32]),
    Count(u64),
}

impl View for StoredTensor<'_> {
    fn dtype(&self) -> Dtype {
        if let Self::Part(..) = self { Dtype::F32 } else { Dtype::I64 }
    }

    fn shape(&self) -> &[usize] {
        if let Self::Part(parameter, _) = self { &parameter.shape } else { &[] }
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Owned(match self {
            Self::Part(parameter, flat) => {
                let mut bytes = Vec::with_capacity(parameter.range.len());
                parameter.positions().for_each(|at| bytes.push(flat[at].to_le_bytes()));
                bytes.into_flattened()
            }
            Self::Count(count) => count.to_le_bytes().into(),
        })
    }

    fn data_len(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

impl Parameter {
    /// For each value in PyTorch's order, where it is in the flat buffer.
    fn positions(&self) -> impl Iterator<Item = usize> {
        let pixels = self.receptive.pixels();
        let channels = self.receptive.channels;
        let outputs = self.range.clone().step_by(self.receptive.size());
        outputs.flat_map(move |start| {
            (start..start + channels)
                .flat_map(move |first| (0..pixels).map(move |pixel| first + pixel * channels))
        })
    }

    fn read(&self, file: &SafeTensors, name: &str, flat: &mut [f32]) -> Result<(), String> {
        let tensor = file.tensor(name).map_err(|_| format!("it has no tensor `{name}`"))?;
        if tensor.shape() != self.shape {
            let (found, needed) = (tensor.shape(), &self.shape);
            return Err(format!(
                "`{name}` has the shape {found:?}, and the model needs {needed:?}"
            ));
        }
        let values = floats(&tensor)
            .ok_or_else(|| format!("`{name}` holds {}, not floats", tensor.dtype()))?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(format!("`{name}` has values that are not finite"));
        }
        self.positions().zip(values).for_each(|(at, value)| flat[at] = value);
        Ok(())
    }
}

impl Model {
    /// Cuts a buffer laid out like the parameters into tensors called `name(parameter)`.
    pub fn to_tensors<'a>(
        &'a self,
        flat: &'a [f32],
        name: impl Fn(&str) -> String,
    ) -> Vec<(String, StoredTensor<'a>)> {
        let parameters = self.parameters_in(flat.len()).iter();
        parameters
            .map(|parameter| (name(&parameter.name), StoredTensor::Part(parameter, flat)))
            .collect()
    }

    /// The reverse of [`Self::to_tensors`], for a buffer of that many values.
    pub fn gather(
        &self,
        file: &SafeTensors,
        values: usize,
        name: impl Fn(&str) -> String,
    ) -> Result<Vec<f32>, String> {
        let mut flat = vec![0.0; values];
        for parameter in self.parameters_in(values) {
            parameter.read(file, &name(&parameter.name), &mut flat)?;
        }
        Ok(flat)
    }

    /// A `state_dict` after so many steps.
    pub fn state_dict<'a>(
        &'a self,
        flat: &'a [f32],
        steps: u64,
    ) -> Vec<(String, StoredTensor<'a>)> {
        let names = self.parameters.iter().filter_map(|parameter| counter_beside(&parameter.name));
        let counters = names.map(|name| (name, StoredTensor::Count(steps)));
        counters.chain(self.to_tensors(flat, str::to_owned)).collect()
    }

    /// The parameters of the last layer that has any, unless `file` has them for as many outputs.
    fn unfit_head(&self, file: &SafeTensors) -> &[Parameter] {
        let [.., weight, bias] = self.parameters_in(self.trainable) else { return &[] };
        let differs = |tensor: TensorView| {
            tensor.shape() != weight.shape && tensor.shape().get(1..) == weight.shape.get(1..)
        };
        if weight.shape.len() == 2 && file.tensor(&weight.name).is_ok_and(differs) {
            &self.parameters_in(bias.range.end)[self.parameters_in(weight.range.start).len()..]
        } else {
            &[]
        }
    }

    pub fn starting_weights(&self, config: &Config) -> Result<Vec<f32>> {
        match &config.model.weights {
            Some(path) => {
                let path = expand_path(path).map_err(Error::input)?;
                self.read_weights(&read_file(&path)?, &path, Some(config.seed))
            }
            None => Ok(self.random_weights(config.seed)),
        }
    }

    /// With a seed, a last layer that has another number of outputs starts afresh.
    pub fn read_weights(&self, bytes: &[u8], path: &Path, seed: Option<u64>) -> Result<Vec<f32>> {
        let help = "write it with safetensors.torch.save_file(model.state_dict(), path), from the matching model";
        let shown = path.display();
        let file = SafeTensors::deserialize(bytes)
            .or_input(format_args!("{shown} is not a whole safetensors file"))
            .map_err(|error| error.help(help))?;
        let is_unused = |name: &&str| {
            !name.ends_with(COUNTER)
                && self.parameters.iter().all(|parameter| parameter.name != *name)
        };
        let fresh = if seed.is_some() { self.unfit_head(&file) } else { &[] };
        let mut flat = self.random_weights(seed.unwrap_or(0));
        let read = (self.parameters.iter())
            .filter(|parameter| fresh.iter().all(|head| head.name != parameter.name))
            .try_for_each(|parameter| parameter.read(&file, &parameter.name, &mut flat));
        match (read, file.names().into_iter().filter(is_unused).min()) {
            (Ok(()), None) => Ok(()),
            (Ok(()), Some(unused)) => Err(format!("the model has no place for `{unused}`")),
            (Err(why), Some(unused)) => {
                Err(format!("{why}, and the model has no place for `{unused}`"))
            }
            (Err(why), None) => Err(why),
        }
        .or_input(format_args!("the weights {shown} do not fit the model"))
        .map_err(|error| error.help(help))?;
        if let Some(Parameter { name, .. }) = fresh.first() {
            eprintln!(
                "`{name}` starts afresh, with {} outputs; the rest is from {shown}",
                self.outputs
            );
        }
        Ok(flat)
    }
}

pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).or_input(format_args!("cannot read the weights {}", path.display()))
}

/// PyTorch's batch norm also counts its steps.
pub fn counter_beside(parameter: &str) -> Option<String> {
    parameter.strip_suffix("running_mean").map(|norm| format!("{norm}{COUNTER}"))
}

/// One tensor at a time, where the library's own functions would hold the whole file in memory.
pub fn write<const N: usize>(
    mut tensors: Vec<(String, impl View)>,
    metadata: [(&str, String); N],
    out: &mut dyn Write,
) -> io::Result<()> {
    // The widest first, so that each is aligned.
    tensors.sort_by_cached_key(|(name, view)| (Reverse(view.dtype().bitsize()), name.clone()));
    let metadata = Map::from_iter(metadata.map(|(key, value)| (key.into(), value.into())));
    let mut header = Map::from_iter([("__metadata__".into(), metadata.into())]);
    let mut end = 0;
    for (name, view) in &tensors {
        let offsets = [end, end + view.data_len()];
        let entry = json!({"dtype": view.dtype(), "shape": view.shape(), "data_offsets": offsets});
        header.insert(name.clone(), entry);
        end = offsets[1];
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    for (_, view) in &tensors {
        out.write_all(&view.data())?;
    }
    Ok(())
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
