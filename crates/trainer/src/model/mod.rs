//! A layer list turned into what a backend runs: fused stages over one flat parameter buffer.

mod build;
mod builder;
mod presets;
pub mod weights;

use std::fmt;
use std::ops::Range;

use crate::random::{Purpose, Random};

pub use self::build::OutputSpec;

/// PyTorch's defaults for batch norm.
pub const NORM_EPSILON: f32 = 1e-5;
pub const NORM_MOMENTUM: f32 = 0.1;

/// One sample's activations, stored row by row with channels last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl Shape {
    pub fn row(channels: usize) -> Self {
        Self { height: 1, width: 1, channels }
    }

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
    pub const PIXEL: Self = Self { kernel: 1, stride: 1, padding: 0 };

    /// The shape of the result. The window must fit in the padded input.
    pub fn slide(self, input: Shape, channels: usize) -> Shape {
        let positions = |extent: usize| (extent + 2 * self.padding - self.kernel) / self.stride + 1;
        Shape { height: positions(input.height), width: positions(input.width), channels }
    }
}

/// What follows a batch norm in its stage: `pool(relu(norm(x)))`, or `relu(relu(norm(x)) + skip)`, with any
/// part left out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FusedNorm {
    pub inner_relu: bool,
    pub pool: Option<Window>,
    pub outer_relu: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Conv {
        window: Window,
        bias: bool,
        relu: bool,
        pool: Option<Window>,
    },
    Linear {
        relu: bool,
    },
    Norm(FusedNorm),
    /// Adds the skip.
    Add {
        relu: bool,
    },
    MaxPool(Window),
    AvgPool {
        kernel: [usize; 2],
        stride: usize,
    },
    Relu,
    /// `layer` counts the layers before it, and seeds the mask.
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
    /// The activation that it takes. Number 0 is the model's input, and `n + 1` stage `n`'s output.
    pub from: usize,
    /// At the end of a residual block, this is the other activation that it takes.
    pub skip: Option<usize>,
    pub opens_a_block: bool,
    /// Weights as `[output][row][column][input]`, then biases. Empty for an op without any.
    pub parameters: Range<usize>,
    /// Running means, then variances, counted from the end of the trainable values.
    pub statistics: Range<usize>,
}

impl Stage {
    pub fn needs_input_gradient(&self) -> bool {
        self.parameters.start > 0
    }

    /// Whether its backward pass leaves its result where the gradient entered.
    pub fn works_in_place(&self) -> bool {
        matches!(self.op, Op::Norm(FusedNorm { pool: None, .. })) && self.skip.is_none()
    }

    /// A backend has three buffers for gradients: what enters a stage, what leaves it, and what
    /// waits for a block's other branch. This passes them on after the backward pass of stage
    /// `index`, and says whether to add the third to the first.
    pub fn pass_on<T>(&self, index: usize, [dy, dx, waiting]: &mut [T; 3]) -> bool {
        if self.skip.is_some() {
            std::mem::swap(dy, waiting);
        }
        if !self.works_in_place() {
            std::mem::swap(dy, dx);
        }
        if self.from != index {
            std::mem::swap(dy, waiting);
        }
        self.opens_a_block && self.needs_input_gradient()
    }
}

/// A named view of the flat buffer.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Name and shape in PyTorch.
    pub name: String,
    pub shape: Vec<usize>,
    pub range: Range<usize>,
    /// What one output is connected to. PyTorch stores that with channels first.
    pub receptive: Shape,
    start: Initializer,
}

#[derive(Clone, Copy, Debug)]
enum Initializer {
    At(f32),
    /// Uniform, on both sides of zero.
    Within(f32),
}

/// Stages whose gradients are reduced together.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub stages: Range<usize>,
    pub parameters: Range<usize>,
}

#[derive(Default)]
pub struct Model {
    pub stages: Vec<Stage>,
    /// The trainable ones, and then the running statistics.
    pub parameters: Vec<Parameter>,
    /// How many of the values are trained.
    pub trainable: usize,
    /// In the order of the backward pass. Stages before the first weights are in none.
    pub buckets: Vec<Bucket>,
    pub outputs: usize,
}

impl Model {
    pub fn parameter_count(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.range.end)
    }

    pub fn has_one_reader(&self, activation: usize) -> bool {
        let reads = self.stages.iter().flat_map(|stage| [Some(stage.from), stage.skip]);
        reads.filter(|&read| read == Some(activation)).count() == 1
    }

    /// If a block ends in a norm with no inner ReLU, and its shortcut in a bare one: the latter's stage.
    /// A device may apply both at once.
    pub fn shortcut_norm(&self, end: &Stage) -> Option<usize> {
        let skip = end.skip?;
        let index = skip.checked_sub(1)?;
        let Stage { op, skip: its_skip, .. } = self.stages[index];
        let is_bare = op == Op::Norm(FusedNorm::default()) && its_skip.is_none();
        let is_norm = matches!(end.op, Op::Norm(FusedNorm { inner_relu: false, .. }));
        (is_norm && is_bare && self.has_one_reader(skip)).then_some(index)
    }

    /// Whether a stage is a norm with no skip or pooling, and only the convolution after it reads its
    /// output. A device may leave it to that one to apply the norm, and never store the output.
    pub fn feeds_only_a_convolution(&self, index: usize) -> bool {
        let is_reader = |next: &Stage| next.from == index + 1 && matches!(next.op, Op::Conv { .. });
        self.stages[index].works_in_place()
            && self.stages.get(index + 1).is_some_and(is_reader)
            && self.has_one_reader(index + 1)
    }

    /// Gives the parameters in a buffer of that many values: all, or the trainable ones.
    pub fn parameters_in(&self, values: usize) -> &[Parameter] {
        &self.parameters
            [..self.parameters.partition_point(|parameter| parameter.range.end <= values)]
    }

    pub fn random_weights(&self, seed: u64) -> Vec<f32> {
        let mut weights = vec![0.0; self.parameter_count()];
        for (parameter, index) in self.parameters.iter().zip(0..) {
            let mut random = Random::new(seed, Purpose::Weights).fork(index);
            weights[parameter.range.clone()].fill_with(|| match parameter.start {
                Initializer::At(value) => value,
                Initializer::Within(bound) => random.around_zero(bound),
            });
        }
        weights
    }
}
