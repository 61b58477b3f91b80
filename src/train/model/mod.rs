//! A layer list turned into what a backend runs: fused stages over one flat parameter buffer.

mod build;
pub mod weights;

use std::fmt;
use std::ops::Range;

use super::random::{Purpose, Random};

/// One sample's activations, stored row by row with channels last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl Shape {
    pub fn pixels(self) -> usize {
        self.height * self.width
    }

    pub fn size(self) -> usize {
        self.pixels().saturating_mul(self.channels)
    }
}

/// In PyTorch's order, which is the one users know.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.channels, self.height, self.width)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
}

impl Window {
    /// The shape of the result. The window must fit in the padded input.
    pub fn slide(self, input: Shape, channels: usize) -> Shape {
        let positions = |extent: usize| (extent + 2 * self.padding - self.kernel) / self.stride + 1;
        Shape { height: positions(input.height), width: positions(input.width), channels }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Conv {
        window: Window,
        relu: bool,
        pool: Option<Window>,
    },
    Linear {
        relu: bool,
    },
    MaxPool(Window),
    Relu,
    /// `layer` is the position in the config's list, which seeds the mask.
    Dropout {
        p: f64,
        layer: usize,
    },
}

#[derive(Clone, Debug)]
pub struct Stage {
    pub op: Op,
    pub input: Shape,
    pub output: Shape,
    /// Weights as `[output][row][column][input]`, then biases. Empty for an op without any.
    pub parameters: Range<usize>,
}

/// A named view of the flat buffer.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Name and shape in the matching `nn.Sequential`.
    pub name: String,
    pub shape: Vec<usize>,
    pub range: Range<usize>,
    /// What one output is connected to. PyTorch stores that with channels first.
    pub receptive: Shape,
    fan_in: usize,
}

/// Stages whose gradients are reduced together.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub stages: Range<usize>,
    pub parameters: Range<usize>,
}

pub struct Model {
    pub stages: Vec<Stage>,
    pub parameters: Vec<Parameter>,
    /// In the order of the backward pass. Stages before the first weights are in none.
    pub buckets: Vec<Bucket>,
    pub outputs: usize,
}

impl Model {
    pub fn parameter_count(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.range.end)
    }

    /// The distribution of PyTorch's default: uniform within one over the root of the fan-in.
    pub fn random_weights(&self, seed: u64) -> Vec<f32> {
        let mut weights = vec![0.0; self.parameter_count()];
        for (parameter, index) in self.parameters.iter().zip(0..) {
            let mut random = Random::new(seed, Purpose::Weights).fork(index);
            let bound = (parameter.fan_in as f32).sqrt().recip();
            weights[parameter.range.clone()].fill_with(|| random.around_zero(bound));
        }
        weights
    }
}
