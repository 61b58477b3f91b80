//! Small models that between them use every operation of the GPU backend.
//!
//! In 16 bits, rounding would tip many a ReLU and maximum the other way, and only a loose tolerance
//! would pass. So inputs and weights are small whole numbers times a power of two: the first forward
//! pass is then exact in every precision, ties included.

use crate::error::Result;
use crate::train::backend::State;
use crate::train::config::{Layer, Optimizer};
use crate::train::data::{Dataset, Split};
use crate::train::model::{Model, Shape};
use crate::train::precision::Scaler;
use crate::train::random::{Purpose, Random};

const CLASSES: usize = 11;
pub const SAMPLES: usize = 300;
/// About this many of a unit's weights are not zero, which keeps its sum within bf16's 8 bits.
const LIVE_WEIGHTS: usize = 8;

/// Its momentum buffer is the sum of the gradients, and the weights stay as they are.
const STAND_STILL: Optimizer =
    Optimizer::Sgd { lr: 0.0, momentum: 1.0, nesterov: false, weight_decay: 0.0 };

pub struct Case {
    pub name: &'static str,
    pub model: Model,
    pub data: Dataset,
    pub optimizer: Optimizer,
    /// The sizes of the batches. The first is the largest.
    pub batches: &'static [usize],
}

fn conv(channels: usize, kernel: usize, stride: usize, padding: usize) -> Layer {
    Layer::Conv { channels, kernel, stride, padding }
}

fn pool(kernel: usize, stride: usize) -> Layer {
    Layer::MaxPool { kernel, stride }
}

fn linear(features: usize) -> Layer {
    Layer::Linear { features }
}

impl Case {
    pub fn all() -> Result<Vec<Self>> {
        use Layer::{Flatten, Relu};
        let (dropout, head) = (Layer::Dropout { p: 0.5 }, linear(CLASSES));
        let nesterov =
            Optimizer::Sgd { lr: 0.02, momentum: 0.8, nesterov: true, weight_decay: 0.1 };
        let adamw = Optimizer::AdamW { lr: 0.01, betas: [0.8, 0.9], eps: 1e-2, weight_decay: 0.3 };
        Ok(vec![
            Self::new(
                "convolutions with pooling",
                &[
                    conv(32, 3, 1, 1),
                    Relu,
                    pool(2, 2),
                    conv(24, 3, 1, 1),
                    Relu,
                    pool(2, 2),
                    Flatten,
                    head,
                ],
                [1, 12, 13],
                STAND_STILL,
                &[24, 5, 0],
            )?,
            Self::new(
                "strided convolutions and dropout",
                &[conv(5, 5, 2, 1), Relu, dropout, conv(19, 2, 3, 2), Flatten, dropout, head],
                [3, 11, 14],
                STAND_STILL,
                &[9, 2],
            )?,
            Self::new(
                "pooling and ReLU on their own",
                &[pool(2, 1), conv(9, 1, 1, 0), pool(3, 2), pool(2, 3), Relu, Flatten, head],
                [2, 14, 12],
                STAND_STILL,
                &[7],
            )?,
            Self::new(
                "linear layers",
                &[Relu, Flatten, linear(300), Relu, dropout, linear(CLASSES + 2)],
                [3, 3, 5],
                STAND_STILL,
                &[SAMPLES, 1],
            )?,
            Self::new("SGD", &[Flatten, head], [1, 5, 5], nesterov, &[16; 6])?,
            Self::new("AdamW", &[Flatten, head], [1, 5, 5], adamw, &[16; 6])?,
        ])
    }

    /// It has two buckets, and a last batch that leaves some ranks without a sample.
    pub fn shared() -> Result<Self> {
        let layers = [
            conv(16, 3, 1, 1),
            Layer::Relu,
            Layer::Flatten,
            linear(480),
            Layer::Relu,
            linear(CLASSES),
        ];
        Self::new("a step on all ranks", &layers, [1, 6, 6], STAND_STILL, &[16, 1])
    }

    fn new(
        name: &'static str,
        layers: &[Layer],
        [channels, height, width]: [usize; 3],
        optimizer: Optimizer,
        batches: &'static [usize],
    ) -> Result<Self> {
        let shape = Shape { height, width, channels };
        let mut random = Random::new(0, Purpose::Synthetic);
        let mut split = || Split {
            pixels: (0..SAMPLES * shape.size()).map(|_| random.below(4) as u8).collect(),
            labels: (0..SAMPLES).map(|_| random.below(CLASSES) as u32).collect(),
        };
        let data = Dataset {
            name: name.into(),
            shape,
            classes: CLASSES,
            train: split(),
            test: split(),
            scale: [1.0, -1.0, 1.0][..channels].into(),
            offset: [-1.0, 1.0, -2.0][..channels].into(),
        };
        Ok(Self { name, model: Model::new(layers, shape, CLASSES)?, data, optimizer, batches })
    }

    pub fn state(&self) -> State {
        let (mut random, mut weights) = (Random::new(0, Purpose::Weights), Vec::new());
        for (layer, pair) in self.model.parameters.chunks(2).enumerate() {
            // Each layer's values are multiples of half of the last one's.
            let units = [0.5, 0.5_f32.powi(layer as i32 + 1)];
            for (parameter, unit) in pair.iter().zip(units) {
                let choices = (2 * parameter.receptive.size() / LIVE_WEIGHTS).max(3);
                weights.extend(parameter.range.clone().map(|_| match random.below(choices) {
                    0 => unit,
                    1 => -unit,
                    _ => 0.0,
                }));
            }
        }
        // A scale that does not overflow.
        let scaler = Some(Scaler { scale: 64.0, ..Scaler::default() });
        State { scaler, ..State::new(&self.optimizer, weights) }
    }
}
