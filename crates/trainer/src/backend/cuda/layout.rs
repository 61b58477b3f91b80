//! Where values lie on the GPU. Channels are padded with zeros to whole packs, as tensor cores
//! need; the padding gets no gradient, and so stays zero.

use std::ops::Range;

use super::kernels::PACK;
use crate::model::{Bucket, Model, Op, Shape, Window};

pub fn padded(shape: Shape) -> Shape {
    Shape { channels: shape.channels.next_multiple_of(PACK), ..shape }
}

/// One stage of the model. The shapes are without padding, and the ranges with it.
pub struct StageLayout {
    pub op: Op,
    pub input: Shape,
    pub output: Shape,
    pub weights: Range<usize>,
    pub biases: Range<usize>,
    /// These count from the end of the trainable values.
    pub statistics: Range<usize>,
}

pub struct ModelLayout {
    pub input: Shape,
    pub stages: Vec<StageLayout>,
}

impl ModelLayout {
    pub fn new(model: &Model, image: Shape) -> Self {
        // Padding each pixel of a grey image would make a first linear layer 8 times as large.
        let is_spatial = model.stages.iter().any(|stage| match stage.op {
            Op::Conv { .. } | Op::MaxPool(_) | Op::AvgPool { .. } => true,
            Op::Norm(_) => stage.input.pixels() > 1,
            _ => false,
        });
        let first = if is_spatial { image } else { Shape::row(image.size()) };
        let mut stages = Vec::<StageLayout>::new();
        let mut start = 0;
        let mut statistics = 0..0;
        for stage in &model.stages {
            let input = stage.from.checked_sub(1).map_or(first, |index| stages[index].output);
            let (outputs, inputs) = (padded(stage.output).channels, padded(input).channels);
            let (output, weights, biases) = match stage.op {
                Op::Conv { window: Window { kernel, .. }, bias, .. } => {
                    (stage.output, outputs * kernel * kernel * inputs, outputs * usize::from(bias))
                }
                Op::Linear { .. } => (stage.output, outputs * padded(input).size(), outputs),
                Op::Norm(_) => (stage.output, outputs, outputs),
                Op::MaxPool(_) | Op::AvgPool { .. } => (stage.output, 0, 0),
                Op::Relu | Op::Add { .. } | Op::Dropout { .. } => (input, 0, 0),
            };
            let weights = start..start + weights;
            let biases = weights.end..weights.end + biases;
            let lines = if stage.statistics.is_empty() { 0 } else { 2 };
            start = biases.end;
            statistics = statistics.end..statistics.end + lines * outputs;
            stages.push(StageLayout {
                op: stage.op,
                input,
                output,
                weights,
                biases,
                statistics: statistics.clone(),
            });
        }
        Self { input: first, stages }
    }

    pub fn trainable(&self) -> usize {
        self.stages.last().map_or(0, |last| last.biases.end)
    }

    pub fn statistics(&self) -> usize {
        self.stages.last().map_or(0, |last| last.statistics.end)
    }

    pub fn parameters(&self, Bucket { stages, .. }: &Bucket) -> Range<usize> {
        self.stages[stages.start].weights.start..self.stages[stages.end - 1].biases.end
    }

    /// The host's values in their order, as runs that are whole on the GPU too.
    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        // So many of the runs in a range, each of so many channels.
        let runs = |range: &Range<usize>, count: usize, channels: usize| {
            let starts = range.clone().step_by(channels.next_multiple_of(PACK)).take(count);
            starts.map(move |start| start..start + channels)
        };
        let trainable = self.stages.iter().flat_map(
            move |StageLayout { op, input, output, weights, biases, .. }| {
                let taps = weights.len() / (padded(*output).channels * padded(*input).channels);
                let count = if let Op::Norm(_) = op { 1 } else { output.channels * taps };
                runs(weights, count, input.channels).chain(runs(biases, 1, output.channels))
            },
        );
        let first = self.trainable();
        trainable.chain(self.stages.iter().flat_map(
            move |StageLayout { output, statistics, .. }| {
                runs(&(first + statistics.start..first + statistics.end), 2, output.channels)
            },
        ))
    }

    /// The trainable values, and the statistics after them if `host` has those.
    pub fn pad(&self, mut host: &[f32]) -> Vec<f32> {
        let mut device = Vec::new();
        for run in self.runs() {
            let Some(values) = host.split_off(..run.len()) else { break };
            device.resize(run.start, 0.0);
            device.extend_from_slice(values);
        }
        let statistics = if device.len() > self.trainable() { self.statistics() } else { 0 };
        device.resize(self.trainable() + statistics, 0.0);
        device
    }

    pub fn unpad(&self, device: &[f32]) -> Vec<f32> {
        let mut host = Vec::with_capacity(device.len());
        for run in self.runs().map_while(|run| device.get(run)) {
            host.extend_from_slice(run);
        }
        host
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Layer;
    use crate::model::OutputSpec;

    fn layout(layers: &[Layer], image: Shape) -> (Model, ModelLayout) {
        let model = Model::of_layers(layers, image, OutputSpec::Classes(2)).unwrap();
        let layout = ModelLayout::new(&model, image);
        (model, layout)
    }

    #[test]
    fn padding_adds_zeros_and_loses_nothing() {
        let conv = Layer::conv(9, 2, 1, 0);
        let (model, layout) = layout(
            &[conv, Layer::BatchNorm, Layer::Flatten, Layer::Linear { features: 3 }],
            Shape { height: 3, width: 4, channels: 3 },
        );
        let host: Vec<_> = (1..=model.parameter_count()).map(|value| value as f32).collect();
        let device = layout.pad(&host);
        assert_eq!(device.len(), 16 * 4 * 8 + 16 + 4 * 16 + 8 * 6 * 16 + 8);
        assert_eq!(device[..11], [1.0, 2.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0, 4.0, 5.0, 6.0]);
        assert_eq!(device[16 * 4 * 8], (9 * 4 * 3 + 1) as f32);
        assert_eq!(layout.unpad(&device), host);
    }

    #[test]
    fn an_image_that_is_only_flattened_is_padded_once() {
        let layers = [Layer::Relu, Layer::Flatten, Layer::Linear { features: 8 }];
        let (_, layout) = layout(&layers, Shape { height: 5, width: 5, channels: 1 });
        assert_eq!(layout.stages[1].weights, 0..8 * 32);
    }
}
