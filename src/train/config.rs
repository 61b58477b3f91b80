//! What to train: the keys of a config, their defaults and their limits.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::precision::Precision;
use crate::config::{Field, Section, expand_path};
use crate::error::Result;

const MAX_LAYERS: usize = 1000;
const MAX_WIDTH: usize = 1 << 24;
const MAX_WINDOW: usize = 1 << 10;
const MAX_COUNT: usize = u32::MAX as usize;

/// The keys in which a resumed run may differ from the one that began it.
const FREE_KEYS: [&str; 9] = [
    "data.path",
    "train.epochs",
    "train.steps",
    "train.device",
    "train.precision",
    "train.cuda_graph",
    "train.deterministic",
    "train.log_every",
    "train.keep_checkpoints",
];

/// Serialises to the config's own keys. Run directories store that form, so a key added later
/// must be left out of it while it has its default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub seed: u64,
    pub data: Data,
    pub model: Model,
    pub optimizer: Optimizer,
    pub train: Schedule,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Data {
    #[serde(flatten)]
    pub source: Source,
    /// One value, or one for each channel.
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "format", rename_all = "lowercase")]
pub enum Source {
    Idx { path: String },
    Synthetic { train_samples: usize, test_samples: usize, classes: usize, shape: [usize; 3] },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub layers: Vec<Layer>,
    pub weights: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Layer {
    Conv { channels: usize, kernel: usize, stride: usize, padding: usize },
    Relu,
    MaxPool { kernel: usize, stride: usize },
    Flatten,
    Linear { features: usize },
    Dropout { p: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Optimizer {
    Sgd { lr: f64, momentum: f64, nesterov: bool, weight_decay: f64 },
    AdamW { lr: f64, betas: [f64; 2], eps: f64, weight_decay: f64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Schedule {
    #[serde(flatten)]
    pub length: Length,
    pub batch_size: usize,
    pub shuffle: bool,
    pub device: Device,
    /// Absent for `auto`.
    pub precision: Option<Precision>,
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
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

impl Config {
    pub const KEYS: [&str; 5] = ["seed", "data", "model", "optimizer", "train"];

    pub fn read(root: &Section) -> Result<Self> {
        Ok(Self {
            seed: root.or("seed", 0, |seed| seed.whole(0..=i64::MAX as usize))? as u64,
            data: read_data(&root.section("data")?)?,
            model: read_model(&root.section("model")?)?,
            optimizer: read_optimizer(&root.section("optimizer")?)?,
            train: read_schedule(&root.section("train")?)?,
        })
    }

    /// Every dotted key that makes this experiment what it is, with its value.
    pub fn identity(&self) -> BTreeMap<String, Value> {
        fn flatten(key: String, value: Value, keys: &mut BTreeMap<String, Value>) {
            match value {
                Value::Null => {}
                Value::Object(table) => table
                    .into_iter()
                    .for_each(|(name, item)| flatten(format!("{key}.{name}"), item, keys)),
                Value::Array(items) if items.iter().any(Value::is_object) => {
                    items
                        .into_iter()
                        .enumerate()
                        .for_each(|(index, item)| flatten(format!("{key}.{index}"), item, keys));
                }
                value => drop(keys.insert(key.trim_start_matches('.').into(), value)),
            }
        }
        let mut keys = BTreeMap::new();
        flatten(String::new(), serde_json::json!(self), &mut keys);
        keys.retain(|key, _| !FREE_KEYS.contains(&key.as_str()));
        keys
    }
}

fn count(limit: usize) -> impl Fn(Field) -> Result<usize> {
    move |field| field.whole(1..=limit)
}

fn positive(field: Field) -> Result<f64> {
    field.number("a number above 0", |number| number as f32 > 0.0)
}

fn non_negative(field: Field) -> Result<f64> {
    field.number("a number that is 0 or more", |number| number >= 0.0)
}

fn fraction(field: Field) -> Result<f64> {
    field.number("at least 0 and below 1", |number| (0.0..1.0).contains(&(number as f32)))
}

fn list<T>(field: &Field, read: impl Fn(Field) -> Result<T>) -> Result<Vec<T>> {
    field.items().into_iter().map(read).collect()
}

fn exactly<T, const N: usize>(
    field: Field,
    form: &str,
    read: impl Fn(Field) -> Result<T>,
) -> Result<[T; N]> {
    list(&field, read)?.try_into().map_err(|_| field.error(&format!("must be {form}")))
}

/// Kept as written: a variable such as `$SCRATCH` may expand differently in the next run.
fn path(field: Field) -> Result<String> {
    field.parsed(|text| expand_path(text).map(|_| text.to_owned()))
}

/// Reads the key that says which other keys a table may have, and refuses the rest.
fn kind(table: &Section, tag: &str, kinds: &[(&'static str, &[&str])]) -> Result<&'static str> {
    let names: Vec<_> = kinds.iter().map(|(name, _)| *name).collect();
    let chosen = table.optional(tag, |field| field.choice(&names))?;
    let mut keys = vec![tag];
    for key in kinds
        .iter()
        .filter(|(name, _)| chosen.is_none_or(|chosen| chosen == *name))
        .flat_map(|(_, keys)| *keys)
    {
        if !keys.contains(key) {
            keys.push(key);
        }
    }
    table.allow(&keys).map_err(|error| match chosen {
        Some(chosen) => error.note(format_args!("(for {tag} = \"{chosen}\")")),
        None => error,
    })?;
    table
        .need(tag)
        .map_err(|error| error.help(format_args!("the choices are {}", names.join(", "))))?
        .choice(&names)
}

fn read_data(data: &Section) -> Result<Data> {
    let formats: [(_, &[_]); 2] = [
        ("idx", &["path", "mean", "std"]),
        ("synthetic", &["train_samples", "test_samples", "classes", "shape", "mean", "std"]),
    ];
    let source = match kind(data, "format", &formats)? {
        "idx" => Source::Idx { path: path(data.need("path")?)? },
        _ => Source::Synthetic {
            train_samples: data.or("train_samples", 8192, count(MAX_COUNT))?,
            test_samples: data.or("test_samples", 1024, count(MAX_COUNT))?,
            classes: data.or("classes", 10, |classes| classes.whole(2..=1000))?,
            shape: data.or("shape", [1, 28, 28], |shape| {
                exactly(shape, "[channels, height, width]", count(MAX_WINDOW))
            })?,
        },
    };
    Ok(Data {
        source,
        mean: data.or("mean", vec![0.0], |mean| {
            list(&mean, |value| value.number("a number", |_| true))
        })?,
        std: data.or("std", vec![1.0], |std| list(&std, positive))?,
    })
}

fn read_model(model: &Section) -> Result<Model> {
    model.allow(&["layers", "weights"])?;
    let layers = model.need("layers")?;
    if !(1..=MAX_LAYERS).contains(&layers.items().len()) {
        return Err(layers.error(&format!("must have from 1 to {MAX_LAYERS} layers")));
    }
    Ok(Model {
        layers: list(&layers, |layer| read_layer(&layer.section()?))?,
        weights: model.optional("weights", path)?,
    })
}

fn read_layer(layer: &Section) -> Result<Layer> {
    let types: [(_, &[_]); 6] = [
        ("conv", &["channels", "kernel", "stride", "padding"]),
        ("relu", &[]),
        ("maxpool", &["kernel", "stride"]),
        ("flatten", &[]),
        ("linear", &["features"]),
        ("dropout", &["p"]),
    ];
    let kernel = || layer.need("kernel")?.whole(1..=MAX_WINDOW);
    Ok(match kind(layer, "type", &types)? {
        "conv" => Layer::Conv {
            channels: layer.need("channels")?.whole(1..=MAX_WIDTH)?,
            kernel: kernel()?,
            stride: layer.or("stride", 1, count(MAX_WINDOW))?,
            padding: layer.or("padding", 0, |padding| padding.whole(0..=MAX_WINDOW))?,
        },
        "relu" => Layer::Relu,
        "maxpool" => Layer::MaxPool {
            kernel: kernel()?,
            stride: layer.or("stride", kernel()?, count(MAX_WINDOW))?,
        },
        "flatten" => Layer::Flatten,
        "linear" => Layer::Linear { features: layer.need("features")?.whole(1..=MAX_WIDTH)? },
        _ => Layer::Dropout { p: layer.or("p", 0.5, fraction)? },
    })
}

fn read_optimizer(table: &Section) -> Result<Optimizer> {
    let types: [(_, &[_]); 2] = [
        ("sgd", &["lr", "momentum", "nesterov", "weight_decay"]),
        ("adamw", &["lr", "betas", "eps", "weight_decay"]),
    ];
    let chosen = kind(table, "type", &types)?;
    let lr = table.or("lr", 1e-3, non_negative)?;
    if chosen == "adamw" {
        return Ok(Optimizer::AdamW {
            lr,
            betas: table.or("betas", [0.9, 0.999], |betas| {
                exactly(betas, "a list of two numbers", fraction)
            })?,
            eps: table.or("eps", 1e-8, positive)?,
            weight_decay: table.or("weight_decay", 1e-2, non_negative)?,
        });
    }
    let momentum = table.or("momentum", 0.0, non_negative)?;
    let nesterov = table.or("nesterov", false, Field::boolean)?;
    if nesterov && momentum == 0.0 {
        return Err(table.need("nesterov")?.error("needs a momentum").help("add momentum = 0.9"));
    }
    Ok(Optimizer::Sgd {
        lr,
        momentum,
        nesterov,
        weight_decay: table.or("weight_decay", 0.0, non_negative)?,
    })
}

fn read_schedule(train: &Section) -> Result<Schedule> {
    train.allow(&[
        "epochs",
        "steps",
        "batch_size",
        "shuffle",
        "device",
        "precision",
        "cuda_graph",
        "deterministic",
        "log_every",
        "keep_checkpoints",
    ])?;
    let precision = train
        .or("precision", "f32", |precision| precision.choice(&["f32", "bf16", "f16", "auto"]))?;
    let device =
        match train.or("device", "auto", |device| device.choice(&["auto", "cpu", "cuda"]))? {
            "auto" => Device::Auto,
            "cpu" => Device::Cpu,
            _ => Device::Cuda,
        };
    Ok(Schedule {
        length: read_length(train)?,
        batch_size: train.need("batch_size")?.whole(1..=MAX_WIDTH)?,
        shuffle: train.or("shuffle", true, Field::boolean)?,
        device,
        precision: Precision::ALL.into_iter().find(|known| known.to_string() == precision),
        cuda_graph: train.or("cuda_graph", false, Field::boolean)?,
        deterministic: train.or("deterministic", true, Field::boolean)?,
        log_every: train.or("log_every", 50, count(MAX_COUNT))? as u64,
        keep_checkpoints: train.or("keep_checkpoints", 3, count(MAX_COUNT))?,
    })
}

fn read_length(train: &Section) -> Result<Length> {
    let given = match (train.get("epochs"), train.get("steps")) {
        // `--set train.steps=10` replaces the file's epochs, and the reverse.
        (Some(epochs), Some(steps)) if steps.is_overridden() && !epochs.is_overridden() => {
            (None, Some(steps))
        }
        (Some(epochs), Some(steps)) if epochs.is_overridden() && !steps.is_overridden() => {
            (Some(epochs), None)
        }
        given => given,
    };
    match given {
        (Some(epochs), None) => Ok(Length::Epochs(epochs.whole(1..=MAX_COUNT)? as u64)),
        (None, Some(steps)) => Ok(Length::Steps(steps.whole(1..=MAX_COUNT)? as u64)),
        (Some(_), Some(steps)) => {
            Err(steps.error("and `train.epochs` are both given").help("keep one of them"))
        }
        (None, None) => Err(train
            .error("the length of the run is missing")
            .help("give `epochs` or `steps` under [train]")),
    }
}
