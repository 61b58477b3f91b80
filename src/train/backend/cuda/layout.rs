//! Where values lie on the GPU. Channels are padded with zeros to whole packs, as tensor cores
//! need; the padding gets no gradient, and so stays zero.

use std::ops::Range;

use super::kernels::PACK;
use crate::train::model::{Bucket, Model, Op, Shape};

pub fn padded(shape: Shape) -> Shape {
    Shape { channels: shape.channels.next_multiple_of(PACK), ..shape }
}

/// One stage of the model. The shapes are without padding, and the ranges with it.
pub struct Placed {
    pub op: Op,
    pub input: Shape,
    pub output: Shape,
    pub weights: Range<usize>,
    pub biases: Range<usize>,
}

pub struct Layout {
    pub input: Shape,
    pub stages: Vec<Placed>,
}

impl Layout {
    pub fn new(model: &Model, image: Shape) -> Self {
        // Padding each pixel of a grey image would make a first linear layer 8 times as large.
        let is_spatial =
            model.stages.iter().any(|stage| matches!(stage.op, Op::Conv { .. } | Op::MaxPool(_)));
        let first =
            if is_spatial { image } else { Shape { height: 1, width: 1, channels: image.size() } };
        let stages = model.stages.iter().scan((first, 0), |(shape, end), stage| {
            let (input, start) = (*shape, *end);
            let (output, taps) = match stage.op {
                Op::Conv { window, .. } => (stage.output, window.kernel * window.kernel),
                Op::Linear { .. } => (stage.output, input.pixels()),
                Op::MaxPool(_) => (stage.output, 0),
                Op::Relu | Op::Dropout { .. } => (input, 0),
            };
            let outputs = if taps > 0 { padded(output).channels } else { 0 };
            let middle = start + outputs * taps * padded(input).channels;
            (*shape, *end) = (output, middle + outputs);
            let (weights, biases) = (start..middle, middle..*end);
            Some(Placed { op: stage.op, input, output, weights, biases })
        });
        Self { input: first, stages: stages.collect() }
    }

    pub fn parameter_count(&self) -> usize {
        self.stages.last().map_or(0, |last| last.biases.end)
    }

    pub fn parameters(&self, Bucket { stages, .. }: &Bucket) -> Range<usize> {
        self.stages[stages.start].weights.start..self.stages[stages.end - 1].biases.end
    }

    /// The parameters in the host's order, as runs that are whole on the GPU too.
    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.stages.iter().filter(|stage| !stage.weights.is_empty()).flat_map(|stage| {
            let (inputs, outputs) = (stage.input.channels, stage.output.channels);
            let used = outputs * (stage.weights.len() / stage.biases.len());
            let starts = (stage.weights.start..stage.weights.start + used)
                .step_by(padded(stage.input).channels);
            let biases = stage.biases.start..stage.biases.start + outputs;
            starts.map(move |start| start..start + inputs).chain([biases])
        })
    }

    pub fn pad(&self, mut host: &[f32]) -> Vec<f32> {
        let mut device = vec![0.0; self.parameter_count()];
        for run in self.runs() {
            let (values, rest) = host.split_at(run.len());
            device[run].copy_from_slice(values);
            host = rest;
        }
        device
    }

    pub fn unpad(&self, device: &[f32]) -> Vec<f32> {
        let mut host = Vec::with_capacity(device.len());
        self.runs().for_each(|run| host.extend_from_slice(&device[run]));
        host
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::config::Layer;

    fn layout(layers: &[Layer], image: Shape) -> (Model, Layout) {
        let model = Model::new(layers, image, 2).unwrap();
        let layout = Layout::new(&model, image);
        (model, layout)
    }

    #[test]
    fn padding_adds_zeros_and_loses_nothing() {
        let conv = Layer::Conv { channels: 9, kernel: 2, stride: 1, padding: 0 };
        let (model, layout) = layout(
            &[conv, Layer::Dropout { p: 0.5 }, Layer::Flatten, Layer::Linear { features: 3 }],
            Shape { height: 3, width: 4, channels: 3 },
        );
        let host: Vec<_> = (1..=model.parameter_count()).map(|value| value as f32).collect();
        let device = layout.pad(&host);
        assert_eq!(device.len(), 16 * 4 * 8 + 16 + 8 * 6 * 16 + 8);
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
