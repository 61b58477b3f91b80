//! Checks that a layer list fits the data, and fuses it into stages.

use super::{Bucket, Model, Op, Parameter, Shape, Stage, Window};
use crate::error::{Error, Result};
use crate::train::config::Layer;

/// Kernels index a sample and the parameters with 32 bits.
const MAX_VALUES: usize = 1 << 31;
/// Enough for a reduction to be limited by bandwidth and not by latency.
const BUCKET_VALUES: usize = 1 << 18;
const SCALAR: Shape = Shape { height: 1, width: 1, channels: 1 };

struct Builder {
    model: Model,
    shape: Shape,
    /// Flattening moves nothing: the next linear layer's weights are permuted instead.
    flat: bool,
}

impl Model {
    pub fn new(layers: &[Layer], input: Shape, classes: usize) -> Result<Self> {
        let model =
            Self { stages: Vec::new(), parameters: Vec::new(), buckets: Vec::new(), outputs: 0 };
        let mut builder = Builder { model, shape: input, flat: false };
        let misfit =
            |why: String| Error::input(format_args!("the model does not fit the data: {why}"));
        for (index, &layer) in layers.iter().enumerate() {
            builder.add(index, layer).map_err(|(why, help)| {
                misfit(format!("`model.layers.{index}` {why}")).help(help)
            })?;
        }
        let Builder { mut model, shape, flat } = builder;
        let ending =
            format!("end `model.layers` with {{ type = \"linear\", features = {classes} }}");
        if !flat || shape.pixels() > 1 {
            return Err(misfit(format!(
                "it ends in an image of {shape}, not in a score for each class"
            ))
            .help(format_args!("flatten it, and {ending}")));
        }
        if shape.channels < classes {
            return Err(misfit(format!(
                "it has {} outputs, but the data has {classes} classes",
                shape.channels
            ))
            .help(ending));
        }
        if model.parameters.is_empty() {
            return Err(misfit("it has no weights to train".into()).help(ending));
        }
        model.outputs = shape.channels;
        model.buckets = buckets(&model.stages);
        Ok(model)
    }
}

/// What is wrong with a layer, and what to do about it.
type Misfit = (String, &'static str);

impl Builder {
    fn add(&mut self, index: usize, layer: Layer) -> Result<(), Misfit> {
        match layer {
            Layer::Conv { channels, kernel, stride, padding } => {
                let window = Window { kernel, stride, padding };
                let output = self.slide(window, channels)?;
                let receptive =
                    Shape { height: kernel, width: kernel, channels: self.shape.channels };
                self.push(Op::Conv { window, relu: false, pool: None }, output);
                self.add_weights(
                    index,
                    vec![channels, receptive.channels, kernel, kernel],
                    receptive,
                )?;
            }
            Layer::Linear { .. } if !self.flat => {
                return Err((
                    format!("is linear, but gets an image of {}", self.shape),
                    "put { type = \"flatten\" } before it",
                ));
            }
            Layer::Linear { features } => {
                let receptive = self.shape;
                self.push(Op::Linear { relu: false }, Shape { channels: features, ..SCALAR });
                self.add_weights(index, vec![features, receptive.size()], receptive)?;
            }
            Layer::MaxPool { kernel, stride } => {
                let window = Window { kernel, stride, padding: 0 };
                let pooled = self.slide(window, self.shape.channels)?;
                match self.model.stages.last_mut() {
                    Some(Stage { op: Op::Conv { pool: pool @ None, .. }, output, .. }) => {
                        (*pool, *output, self.shape) = (Some(window), pooled, pooled);
                    }
                    _ => self.push(Op::MaxPool(window), pooled),
                }
            }
            // ReLU and max pooling commute, so either order fuses.
            Layer::Relu => match self.model.stages.last_mut() {
                Some(Stage { op: Op::Conv { relu, .. } | Op::Linear { relu }, .. }) => *relu = true,
                _ => self.push(Op::Relu, self.shape),
            },
            Layer::Dropout { p } => self.push(Op::Dropout { p, layer: index }, self.shape),
            Layer::Flatten => self.flat = true,
        }
        Ok(())
    }

    fn slide(&self, window: Window, channels: usize) -> Result<Shape, Misfit> {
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
        self.model.stages.push(Stage { op, input: self.shape, output, parameters: offset..offset });
        self.shape = output;
    }

    /// Gives the last stage its weights and biases.
    fn add_weights(
        &mut self,
        index: usize,
        shape: Vec<usize>,
        receptive: Shape,
    ) -> Result<(), Misfit> {
        let (start, outputs, fan_in) = (self.model.parameter_count(), shape[0], receptive.size());
        let biases = start.saturating_add(outputs.saturating_mul(fan_in));
        if biases >= MAX_VALUES - outputs {
            return Err((
                format!("takes the model past the limit of {MAX_VALUES} parameters"),
                "make it narrower",
            ));
        }
        let end = biases + outputs;
        self.model.parameters.extend([
            Parameter {
                name: format!("{index}.weight"),
                shape,
                range: start..biases,
                receptive,
                fan_in,
            },
            Parameter {
                name: format!("{index}.bias"),
                shape: vec![outputs],
                range: biases..end,
                receptive: SCALAR,
                fan_in,
            },
        ]);
        if let Some(stage) = self.model.stages.last_mut() {
            stage.parameters.end = end;
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    const MNIST: Shape = Shape { height: 28, width: 28, channels: 1 };
    const POOL: Layer = Layer::MaxPool { kernel: 2, stride: 2 };

    fn conv(channels: usize) -> Layer {
        Layer::Conv { channels, kernel: 3, stride: 1, padding: 1 }
    }

    fn linear(features: usize) -> Layer {
        Layer::Linear { features }
    }

    #[test]
    fn fuses_layers_and_buckets_from_the_back() {
        let layers = [
            conv(32),
            Layer::Relu,
            POOL,
            conv(64),
            POOL,
            Layer::Relu,
            Layer::Flatten,
            linear(128),
            Layer::Relu,
            linear(10),
        ];
        let model = Model::new(&layers, MNIST, 10).unwrap();
        assert_eq!(model.stages.len(), 4);
        assert_eq!(model.parameter_count(), 421_642);
        assert_eq!(model.parameters[4].name, "7.weight");
        assert_eq!(model.parameters[4].shape, [128, 3136]);
        assert_eq!(
            model.buckets,
            [
                Bucket { stages: 2..4, parameters: 18_816..421_642 },
                Bucket { stages: 0..2, parameters: 0..18_816 }
            ]
        );
    }

    #[test]
    fn names_what_does_not_fit() {
        for (layers, complaint) in [
            (&[linear(10)][..], "`model.layers.0` is linear, but gets an image of 1x28x28"),
            (&[Layer::Flatten, conv(1)], "`model.layers.1` needs an image"),
            (
                &[POOL, POOL, POOL, POOL, POOL],
                "`model.layers.4` has a kernel of 2, but gets an image of only 1x1",
            ),
            (&[conv(10)], "ends in an image of 10x28x28"),
            (&[Layer::Flatten, linear(9)], "it has 9 outputs, but the data has 10 classes"),
            (&[Layer::Flatten, linear(1 << 24)], "past the limit"),
            (&[conv(1 << 24)], "more than the limit"),
        ] {
            let error = Model::new(layers, MNIST, 10).err().unwrap();
            assert!(error.text.contains(complaint), "{error}");
        }
    }
}
