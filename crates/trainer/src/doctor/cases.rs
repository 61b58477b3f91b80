//! Models that between them use every operation of the GPU backend.
//!
//! In 16 bits, rounding would tip many a ReLU and maximum the other way, and only a loose tolerance
//! would pass. So inputs and weights are small whole numbers times a power of two: the first forward
//! pass is then exact in every precision, ties included.

use ddpl_shared::error::Result;

use crate::backend::{LossScaler, TrainingState};
use crate::config::{Augment, Layer, Optimizer};
use crate::data::{Array, Dataset, Element, Split};
use crate::model::{Model, Op, OutputSpec, Shape};
use crate::random::{Purpose, Random};

const CLASSES: usize = 11;
pub const SAMPLES: usize = 300;
/// About this many of a unit's weights are not zero, which keeps its sum within bf16's 8 bits.
const LIVE_WEIGHTS: usize = 8;

/// Its momentum buffer is the sum of the gradients, and the weights stay as they are.
const ZERO_LR_OPTIMIZER: Optimizer =
    Optimizer::Sgd { lr: 0.0, momentum: 1.0, nesterov: false, weight_decay: 0.0 };

pub struct Case {
    pub name: &'static str,
    pub model: Model,
    pub data: Dataset,
    pub optimizer: Optimizer,
    /// A refined case smooths its labels, clips its gradients, and takes each step in two batches.
    pub is_refined: bool,
    /// Training times cuDNN's engines. That takes long, so only one case does.
    pub times_engines: bool,
    /// The sizes of the batches. The first is the largest.
    pub batches: &'static [usize],
}

impl Case {
    pub fn all() -> Result<Vec<Self>> {
        use Layer::{BatchNorm, Flatten, GlobalPool, Relu};
        const DROPOUT: Layer = Layer::Dropout { p: 0.5 };
        const HEAD: Layer = Layer::Linear { features: CLASSES };
        let (conv, pool, linear) = (Layer::conv, Layer::pool, Layer::linear);
        let block = |layers: &[Layer], shortcut: &[Layer]| Layer::Residual {
            layers: layers.into(),
            shortcut: shortcut.into(),
        };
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
                    HEAD,
                ],
                [1, 12, 13],
                ZERO_LR_OPTIMIZER,
                &[24, 5, 0],
            )?,
            Self::new(
                "strided convolutions and dropout",
                &[conv(5, 5, 2, 1), Relu, DROPOUT, conv(19, 2, 3, 2), Flatten, DROPOUT, HEAD],
                [3, 11, 14],
                ZERO_LR_OPTIMIZER,
                &[9, 2],
            )?,
            Self::new(
                "pooling and ReLU on their own",
                &[pool(2, 1), conv(9, 1, 1, 0), pool(3, 2), pool(2, 3), Relu, Flatten, HEAD],
                [2, 14, 12],
                ZERO_LR_OPTIMIZER,
                &[7],
            )?,
            Self::new(
                "linear layers",
                &[Relu, Flatten, linear(300), Relu, DROPOUT, linear(CLASSES + 2)],
                [3, 3, 5],
                ZERO_LR_OPTIMIZER,
                &[SAMPLES, 1],
            )?,
            Self::new(
                "residual blocks",
                &[
                    conv(9, 1, 1, 0),
                    Layer::MaxPool { kernel: 3, stride: 2, padding: 1 },
                    block(&[Layer::bare_conv(9, 3, 1), Relu], &[]),
                    Relu,
                    block(&[Layer::bare_conv(10, 3, 2), BatchNorm], &[Layer::bare_conv(10, 1, 2)]),
                    GlobalPool,
                    HEAD,
                ],
                [2, 9, 12],
                ZERO_LR_OPTIMIZER,
                &[9, 1, 0],
            )?,
            Self {
                is_refined: true,
                ..Self::new(
                    "batch norm, clipping and accumulation",
                    &[
                        Layer::bare_conv(12, 3, 1),
                        BatchNorm,
                        Relu,
                        Layer::AvgPool { kernel: 3, stride: 2 },
                        Flatten,
                        HEAD,
                    ],
                    [3, 7, 8],
                    ZERO_LR_OPTIMIZER,
                    &[12, 5],
                )?
            },
            Self::new(
                "batch norm with pooling",
                &[
                    Layer::bare_conv(12, 3, 1),
                    BatchNorm,
                    Relu,
                    Layer::MaxPool { kernel: 3, stride: 2, padding: 1 },
                    block(&[Layer::bare_conv(12, 1, 1)], &[]),
                    Flatten,
                    HEAD,
                ],
                [3, 13, 12],
                ZERO_LR_OPTIMIZER,
                &[12, 7, 0],
            )?,
            Self::new(
                "batch norm with residual sums",
                &[
                    conv(9, 1, 1, 0),
                    block(
                        &[Layer::bare_conv(10, 3, 2), BatchNorm],
                        &[Layer::bare_conv(10, 1, 2), BatchNorm],
                    ),
                    Flatten,
                    HEAD,
                ],
                [3, 9, 12],
                ZERO_LR_OPTIMIZER,
                &[12, 7],
            )?,
            Self::new(
                "batch norm and ReLU around a sum",
                &[
                    conv(9, 1, 1, 0),
                    block(&[Layer::bare_conv(9, 3, 1), BatchNorm, Relu], &[]),
                    Relu,
                    Flatten,
                    HEAD,
                ],
                [3, 5, 6],
                ZERO_LR_OPTIMIZER,
                &[12, 7],
            )?,
            Self::new(
                "augmentation",
                &[conv(8, 3, 1, 0), Flatten, HEAD],
                [3, 6, 7],
                ZERO_LR_OPTIMIZER,
                &[24, 5],
            )?
            .augmented(),
            // cuDNN gives smaller layers other engines than those that real models get.
            Self {
                times_engines: true,
                ..Self::new(
                    "wide convolutions",
                    &[
                        Layer::bare_conv(64, 7, 2),
                        Layer::bare_conv(64, 3, 1),
                        block(
                            &[Layer::bare_conv(128, 3, 2), Layer::bare_conv(128, 3, 1)],
                            &[Layer::bare_conv(128, 1, 2)],
                        ),
                        Flatten,
                        HEAD,
                    ],
                    [3, 32, 32],
                    ZERO_LR_OPTIMIZER,
                    &[64],
                )?
            },
            Self::new("regression", &[Flatten, HEAD], [1, 5, 5], ZERO_LR_OPTIMIZER, &[16, 3])?
                .with_numbers(),
            Self::new("SGD", &[Flatten, HEAD], [1, 5, 5], nesterov, &[16; 6])?,
            Self::new("AdamW", &[Flatten, HEAD], [1, 5, 5], adamw, &[16; 6])?,
        ])
    }

    /// It has two buckets, and a last batch that leaves some ranks without a sample.
    pub fn shared() -> Result<Self> {
        let layers = [
            Layer::conv(16, 3, 1, 1),
            Layer::Relu,
            Layer::Flatten,
            Layer::linear(480),
            Layer::Relu,
            Layer::linear(CLASSES),
        ];
        Self::new("a step on all ranks", &layers, [1, 6, 6], ZERO_LR_OPTIMIZER, &[16, 1])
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
        let mut split = || {
            let pixels = (0..SAMPLES * shape.size()).map(|_| random.below(4) as u8).collect();
            let labels = (0..SAMPLES).map(|_| random.below(CLASSES) as u32).collect();
            Split::labelled(vec![Array::of_pixels(pixels, shape)], labels)
        };
        let data = Dataset {
            name: name.into(),
            shape,
            element: Element::Byte,
            goal: OutputSpec::Classes(CLASSES),
            class_names: Vec::new(),
            train: split(),
            test: split(),
            augment: Default::default(),
            scale: [1.0, -1.0, 1.0][..channels].into(),
            offset: [-1.0, 1.0, -2.0][..channels].into(),
        };
        let model = Model::of_layers(layers, shape, data.goal)?;
        Ok(Self { name, model, data, optimizer, is_refined: false, times_engines: false, batches })
    }

    fn augmented(mut self) -> Self {
        self.data.augment = Augment { crop_padding: 2, flip: true, cutout: 3, resized_crop: None };
        self
    }

    fn with_numbers(mut self) -> Self {
        self.data.goal = OutputSpec::Numbers(CLASSES);
        for split in [&mut self.data.train, &mut self.data.test] {
            split.labels.clear();
            split.numbers.extend((0..SAMPLES * CLASSES).map(|at| (at % 7) as f32));
        }
        self
    }

    pub fn state(&self) -> TrainingState {
        let mut random = Random::new(0, Purpose::Weights);
        let mut weights = self.model.random_weights(0);
        let products = self
            .model
            .stages
            .iter()
            .filter(|stage| matches!(stage.op, Op::Conv { .. } | Op::Linear { .. }));
        for (layer, stage) in products.enumerate() {
            // Each layer's values are multiples of half of the last one's.
            let units = [0.5, 0.5_f32.powi(layer as i32 + 1)];
            let own = self
                .model
                .parameters
                .iter()
                .filter(|parameter| stage.parameters.contains(&parameter.range.start));
            for (parameter, unit) in own.zip(units) {
                let choices = (2 * parameter.receptive.size() / LIVE_WEIGHTS).max(3);
                weights[parameter.range.clone()].fill_with(|| match random.below(choices) {
                    0 => unit,
                    1 => -unit,
                    _ => 0.0,
                });
            }
        }
        // Fused pooling takes another path for each sign of a norm's weight.
        for stage in self.model.stages.iter().filter(|stage| matches!(stage.op, Op::Norm(_))) {
            let (scales, biases) =
                weights[stage.parameters.clone()].split_at_mut(stage.input.channels);
            for (to, &scale) in scales.iter_mut().zip([1.0, -1.0, 0.5, 0.0, 1.0].iter().cycle()) {
                *to = scale;
            }
            for (to, &bias) in biases.iter_mut().zip([0.25, -0.25].iter().cycle()) {
                *to = bias;
            }
        }
        // A scale that does not overflow.
        let scaler = Some(LossScaler { scale: 64.0, ..LossScaler::default() });
        TrainingState { scaler, ..TrainingState::new(&self.model, &self.optimizer, weights) }
    }
}
