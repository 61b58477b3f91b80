//! `[train]`

use ddpl_shared::config::{Field, Section};
use ddpl_shared::error::Result;
use serde::{Deserialize, Serialize};

use super::fields::{MAX_COUNT, MAX_WIDTH, count, either, fraction, is_default, positive};
use super::precision::Precision;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrainConfig {
    #[serde(flatten)]
    pub length: Length,
    pub batch_size: usize,
    pub micro_batch_size: Option<usize>,
    pub shuffle: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub loss: Loss,
    pub label_smoothing: Option<f64>,
    pub clip_norm: Option<f64>,
    pub device: DeviceChoice,
    /// This is absent for `auto`, which is settled once the device is known.
    pub precision: Option<Precision>,
    pub all_reduce_precision: Precision,
    pub cuda_graph: bool,
    pub deterministic: bool,
    pub log_every: u64,
    pub keep_checkpoints: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Length {
    Epochs(u64),
    Steps(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    #[default]
    CrossEntropy,
    Mse,
}

pub fn read_train(train: &Section) -> Result<TrainConfig> {
    train.allow(&[
        "epochs",
        "steps",
        "batch_size",
        "micro_batch_size",
        "shuffle",
        "loss",
        "label_smoothing",
        "clip_norm",
        "device",
        "precision",
        "all_reduce_precision",
        "cuda_graph",
        "deterministic",
        "log_every",
        "keep_checkpoints",
    ])?;
    let precision = train.or("precision", "f32", |precision| {
        precision.choice(&["f32", "tf32", "bf16", "f16", "auto"])
    })?;
    let device =
        match train.or("device", "auto", |device| device.choice(&["auto", "cpu", "cuda"]))? {
            "auto" => DeviceChoice::Auto,
            "cpu" => DeviceChoice::Cpu,
            _ => DeviceChoice::Cuda,
        };
    let loss = match train.optional("loss", |loss| loss.choice(&["cross_entropy", "mse"]))? {
        Some("mse") => Loss::Mse,
        _ => Loss::CrossEntropy,
    };
    let label_smoothing = train.optional("label_smoothing", fraction)?.filter(|&share| share > 0.0);
    if loss == Loss::Mse && label_smoothing.is_some() {
        return Err(train.need("label_smoothing")?.error("is for classes, not for loss = \"mse\""));
    }
    Ok(TrainConfig {
        loss,
        label_smoothing,
        clip_norm: train.optional("clip_norm", positive)?,
        micro_batch_size: train.optional("micro_batch_size", count(MAX_WIDTH))?,
        length: read_length(train)?,
        batch_size: train.need("batch_size")?.whole(1..=MAX_WIDTH)?,
        shuffle: train.or("shuffle", true, Field::boolean)?,
        device,
        precision: Precision::ALL.into_iter().find(|known| known.to_string() == precision),
        all_reduce_precision: match train
            .optional("all_reduce_precision", |field| field.choice(&["f32", "bf16"]))?
        {
            Some("bf16") => Precision::Bf16,
            _ => Precision::F32,
        },
        cuda_graph: train.or("cuda_graph", false, Field::boolean)?,
        deterministic: train.or("deterministic", true, Field::boolean)?,
        log_every: train.or("log_every", 50, count(MAX_COUNT))? as u64,
        keep_checkpoints: train.or("keep_checkpoints", 3, count(MAX_COUNT))?,
    })
}

fn read_length(train: &Section) -> Result<Length> {
    match either(train, ["epochs", "steps"])? {
        [Some(epochs), _] => Ok(Length::Epochs(epochs.whole(1..=MAX_COUNT)? as u64)),
        [_, Some(steps)] => Ok(Length::Steps(steps.whole(1..=MAX_COUNT)? as u64)),
        _ => Err(train
            .error("the length of the run is missing")
            .help("give `epochs` or `steps` under [train]")),
    }
}
