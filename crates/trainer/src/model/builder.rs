//! Adding layers one by one: checking that each fits its input, and fusing them into stages.

use ddpl_shared::error::{Error, Result};

use super::{Bucket, FusedNorm, Initializer, Model, Op, Parameter, Shape, Stage, Window};
use crate::config::Layer;

/// Kernels index a sample and the parameters with 32 bits.
const MAX_VALUES: usize = 1 << 31;
/// Enough for a reduction to be limited by bandwidth and not by latency.
const BUCKET_VALUES: usize = 1 << 18;
/// A GPU keeps a position in a norm's pooling window in 8 bits.
const MAX_NORM_POOL_KERNEL: usize = 16;

/// A layer with its name in PyTorch.
pub type NamedLayer = (String, Layer);
/// What is wrong with a layer, and what to do about it.
type LayerError = (String, &'static str);

pub struct Builder {
    model: Model,
    /// These are placed from 0, until the number of trainable values is known.
    statistics: Vec<Parameter>,
    /// The activation that the next stage takes, and its shape.
    from: usize,
    pub shape: Shape,
    /// Flattening moves nothing: the next linear layer's weights are permuted instead.
    flat: bool,
    /// So many stages have an output that something needs as it is.
    sealed: usize,
    layers: usize,
    is_preset: bool,
    /// He's starting weights for convolutions, as in torchvision's ResNets.
    pub scales_by_fan_out: bool,
}

pub fn numbered(prefix: &str, layers: &[Layer]) -> Vec<NamedLayer> {
    (0..).map(|index: usize| format!("{prefix}{index}")).zip(layers.iter().cloned()).collect()
}

pub fn does_not_fit(why: String) -> Error {
    Error::input(format_args!("the model does not fit the data: {why}"))
}

impl Builder {
    pub fn new(input: Shape, is_preset: bool) -> Self {
        Self {
            model: Model::default(),
            statistics: Vec::new(),
            from: 0,
            shape: input,
            flat: false,
            sealed: 0,
            layers: 0,
            is_preset,
            scales_by_fan_out: false,
        }
    }

    pub fn has_parameters(&self) -> bool {
        !self.model.parameters.is_empty()
    }

    pub fn add_all(&mut self, layers: &[NamedLayer]) -> Result<()> {
        for (name, layer) in layers {
            match layer {
                Layer::Residual { layers, shortcut } => self.add_block(
                    name,
                    &numbered(&format!("{name}.layers."), layers),
                    &numbered(&format!("{name}.shortcut."), shortcut),
                )?,
                _ => self.add(name, layer).map_err(|error| self.blame(name, error))?,
            }
        }
        Ok(())
    }

    fn blame(&self, name: &str, (why, help): LayerError) -> Error {
        if self.is_preset {
            does_not_fit(format!("the preset's layer `{name}` {why}"))
                .help("choose another preset, or another size with `data.resize`")
        } else {
            does_not_fit(format!("`model.layers.{name}` {why}")).help(help)
        }
    }

    /// The shortcut's stages come first.
    pub fn add_block(
        &mut self,
        name: &str,
        body: &[NamedLayer],
        shortcut: &[NamedLayer],
    ) -> Result<()> {
        let first = self.model.stages.len();
        let start = (self.from, self.shape, self.flat);
        self.sealed = first;
        self.add_all(shortcut)?;
        let (skip, skip_shape) = (self.from, self.shape);
        (self.from, self.shape, self.flat) = start;
        self.sealed = self.model.stages.len();
        self.add_all(body)?;
        if self.model.stages.len() == self.sealed {
            return Err(self.blame(name, ("has no layer that computes".into(), "add one")));
        }
        if self.shape != skip_shape {
            let why = format!("would add {} to {skip_shape}", self.shape);
            return Err(self.blame(name, (why, "give it a `shortcut` of the same shape")));
        }
        if !matches!(
            self.open_stage(),
            Some(Stage { op: Op::Norm(FusedNorm { pool: None, .. }), .. })
        ) {
            self.push(Op::Add { relu: false }, self.shape);
        }
        self.model.stages[self.from - 1].skip = Some(skip);
        self.model.stages[first].opens_a_block = true;
        self.layers += 1;
        Ok(())
    }

    /// The last stage, if more may be fused into it.
    fn open_stage(&mut self) -> Option<&mut Stage> {
        self.model.stages[self.sealed..].last_mut()
    }

    fn add(&mut self, name: &str, layer: &Layer) -> Result<(), LayerError> {
        let Shape { height, width, channels: inputs } = self.shape;
        match *layer {
            Layer::Conv { channels, kernel, stride, padding, bias } => {
                let window = Window { kernel, stride, padding };
                let output = self.slide(window, channels)?;
                let receptive = Shape { height: kernel, width: kernel, channels: inputs };
                self.push(Op::Conv { window, bias, relu: false, pool: None }, output);
                self.add_weights(name, vec![channels, inputs, kernel, kernel], receptive, bias)?;
            }
            Layer::Linear { .. } if !self.flat && self.shape.pixels() > 1 => {
                return Err((
                    format!("is linear, but gets an image of {}", self.shape),
                    "put { type = \"flatten\" } before it",
                ));
            }
            Layer::Linear { features } => {
                let receptive = self.shape;
                self.push(Op::Linear { relu: false }, Shape::row(features));
                self.add_weights(name, vec![features, receptive.size()], receptive, true)?;
            }
            Layer::BatchNorm if self.flat && self.shape.pixels() > 1 => {
                return Err(("gets a flattened image".into(), "move it before the flatten layer"));
            }
            Layer::BatchNorm => self.add_norm(name)?,
            Layer::MaxPool { kernel, stride, padding } => {
                let window = Window { kernel, stride, padding };
                let pooled = self.slide(window, inputs)?;
                let fused = self.open_stage().and_then(|Stage { op, output, skip, .. }| match op {
                    Op::Conv { pool: pool @ None, .. } if padding == 0 => Some((pool, output)),
                    Op::Norm(FusedNorm { pool: pool @ None, .. })
                        if skip.is_none() && kernel <= MAX_NORM_POOL_KERNEL =>
                    {
                        Some((pool, output))
                    }
                    _ => None,
                });
                match fused {
                    Some((pool, output)) => {
                        (*pool, *output) = (Some(window), pooled);
                        self.shape = pooled;
                    }
                    None => self.push(Op::MaxPool(window), pooled),
                }
            }
            Layer::AvgPool { kernel, stride } => {
                let pooled = self.slide(Window { kernel, stride, padding: 0 }, inputs)?;
                self.push(Op::AvgPool { kernel: [kernel; 2], stride }, pooled);
            }
            Layer::GlobalPool => {
                self.slide(Window::PIXEL, inputs)?;
                self.push(Op::AvgPool { kernel: [height, width], stride: 1 }, Shape::row(inputs));
            }
            // ReLU and max pooling commute, so either order fuses.
            Layer::Relu => match self.open_stage().map(|stage| (&mut stage.op, stage.skip)) {
                Some(
                    (Op::Conv { relu, .. } | Op::Linear { relu } | Op::Add { relu }, _)
                    | (Op::Norm(FusedNorm { inner_relu: relu, .. }), None)
                    | (Op::Norm(FusedNorm { outer_relu: relu, .. }), Some(_)),
                ) => *relu = true,
                _ => self.push(Op::Relu, self.shape),
            },
            Layer::Dropout { p } => self.push(Op::Dropout { p, layer: self.layers }, self.shape),
            Layer::Flatten => self.flat = true,
            Layer::Residual { .. } => unreachable!("`add_all` takes those"),
        }
        self.layers += 1;
        Ok(())
    }

    fn slide(&self, window: Window, channels: usize) -> Result<Shape, LayerError> {
        let Shape { height, width, .. } = self.shape;
        if self.flat {
            return Err((
                "needs an image, but comes after flatten".into(),
                "move it before the flatten layer",
            ));
        }
        if window.kernel > height.min(width) + 2 * window.padding {
            let why = format!(
                "has a kernel of {}, but gets an image of only {height}x{width}",
                window.kernel
            );
            return Err((why, "use a smaller kernel, more padding, or less pooling before it"));
        }
        let margin = 2 * window.padding + window.kernel;
        let largest = Shape {
            height: height + margin,
            width: width + margin,
            channels: channels.max(self.shape.channels),
        };
        if largest.size() >= MAX_VALUES {
            return Err((
                format!("needs more than the limit of {MAX_VALUES} values a sample"),
                "use fewer channels",
            ));
        }
        Ok(window.slide(self.shape, channels))
    }

    fn push(&mut self, op: Op, output: Shape) {
        let offset = self.model.parameter_count();
        self.model.stages.push(Stage {
            op,
            input: self.shape,
            output,
            from: self.from,
            skip: None,
            opens_a_block: false,
            parameters: offset..offset,
            statistics: 0..0,
        });
        self.from = self.model.stages.len();
        self.shape = output;
    }

    /// Adds it to the last stage.
    fn add_parameter(
        &mut self,
        name: String,
        shape: Vec<usize>,
        receptive: Shape,
        start: Initializer,
    ) -> Result<(), LayerError> {
        let first = self.model.parameter_count();
        let range = first..first.saturating_add(shape[0].saturating_mul(receptive.size()));
        if range.end >= MAX_VALUES {
            return Err((
                format!("takes the model past the limit of {MAX_VALUES} parameters"),
                "make it narrower",
            ));
        }
        self.model.stages[self.from - 1].parameters.end = range.end;
        self.model.parameters.push(Parameter { name, shape, range, receptive, start });
        Ok(())
    }

    fn add_weights(
        &mut self,
        name: &str,
        shape: Vec<usize>,
        receptive: Shape,
        bias: bool,
    ) -> Result<(), LayerError> {
        let outputs = shape[0];
        let bound = if self.scales_by_fan_out && shape.len() == 4 {
            (6.0 / (outputs * receptive.pixels()) as f32).sqrt()
        } else {
            // This is PyTorch's default.
            (receptive.size() as f32).sqrt().recip()
        };
        let start = Initializer::Within(bound);
        self.add_parameter(format!("{name}.weight"), shape, receptive, start)?;
        if bias {
            self.add_parameter(format!("{name}.bias"), vec![outputs], Shape::row(1), start)?;
        }
        Ok(())
    }

    fn add_norm(&mut self, name: &str) -> Result<(), LayerError> {
        let channels = self.shape.channels;
        let receptive = Shape::row(1);
        self.push(Op::Norm(FusedNorm::default()), self.shape);
        for (part, value) in [("weight", 1.0), ("bias", 0.0)] {
            self.add_parameter(
                format!("{name}.{part}"),
                vec![channels],
                receptive,
                Initializer::At(value),
            )?;
        }
        let first = self.statistics.last().map_or(0, |last| last.range.end);
        for (part, at, value) in [("mean", first, 0.0), ("var", first + channels, 1.0)] {
            self.statistics.push(Parameter {
                name: format!("{name}.running_{part}"),
                shape: vec![channels],
                range: at..at + channels,
                receptive,
                start: Initializer::At(value),
            });
        }
        self.model.stages[self.from - 1].statistics = first..first + 2 * channels;
        Ok(())
    }

    pub fn finish(self) -> Model {
        let Self { mut model, statistics, shape, .. } = self;
        let trainable = model.parameter_count();
        model.parameters.extend(statistics.into_iter().map(|statistic| Parameter {
            range: trainable + statistic.range.start..trainable + statistic.range.end,
            ..statistic
        }));
        Model { trainable, outputs: shape.channels, buckets: buckets(&model.stages), ..model }
    }
}

fn buckets(stages: &[Stage]) -> Vec<Bucket> {
    let mut buckets = Vec::new();
    let mut end = stages.len();
    for (index, stage) in
        stages.iter().enumerate().rev().filter(|(_, stage)| !stage.parameters.is_empty())
    {
        let parameters = stage.parameters.start..stages[end - 1].parameters.end;
        if parameters.len() >= BUCKET_VALUES || parameters.start == 0 {
            buckets.push(Bucket { stages: index..end, parameters });
            end = index;
        }
    }
    buckets
}
