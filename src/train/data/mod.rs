//! Labelled images in memory, and the order in which training visits them.

mod idx;
pub mod order;
mod synthetic;

use super::config::{self, Source};
use super::model::Shape;
use crate::config::expand_path;
use crate::error::{Error, Result};

const MAX_SPLIT_BYTES: usize = 1 << 36;

pub struct Dataset {
    pub name: String,
    pub shape: Shape,
    pub classes: usize,
    pub train: Split,
    pub test: Split,
    /// For each channel, `pixel * scale + offset` is the model's input.
    pub scale: Vec<f32>,
    pub offset: Vec<f32>,
}

pub struct Split {
    /// Sample, row, column, channel.
    pub pixels: Vec<u8>,
    pub labels: Vec<u32>,
}

impl Dataset {
    pub fn load(data: &config::Data) -> Result<Self> {
        let (name, shape, classes, [train, test]) = match data.source {
            Source::Idx { ref path } => {
                let path = expand_path(path).map_err(Error::input)?;
                let (shape, splits) = idx::load(&path)?;
                let highest =
                    splits.iter().flat_map(|split| &split.labels).max().copied().unwrap_or(0);
                (path.display().to_string(), shape, highest as usize + 1, splits)
            }
            Source::Synthetic {
                train_samples,
                test_samples,
                classes,
                shape: [channels, height, width],
            } => {
                let shape = Shape { height, width, channels };
                (
                    "synthetic data".into(),
                    shape,
                    classes,
                    synthetic::generate(shape, classes, [train_samples, test_samples])?,
                )
            }
        };
        let mean = per_channel("mean", &data.mean, shape.channels)?;
        let std = per_channel("std", &data.std, shape.channels)?;
        let scale = std.iter().map(|std| (1.0 / (255.0 * std)) as f32).collect();
        let offset = mean.iter().zip(&std).map(|(mean, std)| (-mean / std) as f32).collect();
        Ok(Self { name, shape, classes, train, test, scale, offset })
    }

    /// Tells training sets apart wherever they are stored.
    pub fn fingerprint(&self) -> u32 {
        crc32c::crc32c_append(
            crc32c::crc32c(&self.train.pixels),
            bytemuck::cast_slice(&self.train.labels),
        )
    }
}

fn per_channel(key: &str, values: &[f64], channels: usize) -> Result<Vec<f64>> {
    match *values {
        [value] => Ok(vec![value; channels]),
        _ if values.len() == channels => Ok(values.to_vec()),
        _ => Err(Error::input(format_args!(
            "`data.{key}` has {} values, but the images have {channels} channel(s)",
            values.len()
        ))
        .help("give one value, or one for each channel")),
    }
}
