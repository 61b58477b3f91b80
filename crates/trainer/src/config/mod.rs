//! What to train: the keys of a config, their defaults and their limits.

mod data;
mod fields;
mod model;
mod optimizer;
mod precision;
mod train;

use std::collections::BTreeMap;

use ddpl_shared::config::Section;
use ddpl_shared::error::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::fields::is_default;

pub use self::data::{Augment, DataConfig, DataSource, ImageLayout};
pub use self::model::{Architecture, Layer, ModelConfig, Preset};
pub use self::optimizer::{Decay, Optimizer, Schedule};
pub use self::precision::Precision;
pub use self::train::{DeviceChoice, Length, Loss, TrainConfig};

/// The keys in which a resumed run may differ from the one that began it.
const FREE_KEYS: [&str; 11] = [
    "data.path",
    "train.epochs",
    "train.steps",
    "train.micro_batch_size",
    "train.device",
    "train.precision",
    "train.all_reduce_precision",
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
    pub data: DataConfig,
    #[serde(default, skip_serializing_if = "is_default")]
    pub augment: Augment,
    pub model: ModelConfig,
    pub optimizer: Optimizer,
    #[serde(default, skip_serializing_if = "is_default")]
    pub schedule: Schedule,
    pub train: TrainConfig,
}

impl Config {
    pub const KEYS: [&str; 7] =
        ["seed", "data", "augment", "model", "optimizer", "schedule", "train"];

    pub fn read(root: &Section) -> Result<Self> {
        let config = Self {
            seed: root.or("seed", 0, |seed| seed.whole(0..=i64::MAX as usize))? as u64,
            data: data::read_data(&root.section("data")?)?,
            augment: data::read_augment(&root.section("augment")?)?,
            model: model::read_model(&root.section("model")?)?,
            optimizer: optimizer::read_optimizer(&root.section("optimizer")?)?,
            schedule: optimizer::read_schedule(&root.section("schedule")?)?,
            train: train::read_train(&root.section("train")?)?,
        };
        if config.train.loss == Loss::Mse && !matches!(config.data.source, DataSource::Npz { .. }) {
            let loss = root.section("train")?.need("loss")?;
            return Err(loss
                .error("needs numbers to predict, and this data has classes")
                .help("give inputs and targets as arrays, with `data.format = \"npz\"`"));
        }
        Ok(config)
    }

    /// Every dotted key that makes this experiment what it is, with its value.
    pub fn identity(&self) -> BTreeMap<String, Value> {
        fn flatten(key: String, value: Value, keys: &mut BTreeMap<String, Value>) {
            match value {
                Value::Null => {}
                Value::Object(table) => {
                    for (name, item) in table {
                        flatten(format!("{key}.{name}"), item, keys);
                    }
                }
                Value::Array(items) if items.iter().any(Value::is_object) => {
                    for (index, item) in items.into_iter().enumerate() {
                        flatten(format!("{key}.{index}"), item, keys);
                    }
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
