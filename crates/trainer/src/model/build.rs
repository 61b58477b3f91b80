//! From an architecture to a model whose outputs fit the data.

use ddpl_shared::error::Result;

use super::builder::{Builder, does_not_fit, numbered};
use super::{Model, Shape, presets};
use crate::config::{Architecture, Layer};

/// What the data asks of a model's outputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputSpec {
    Classes(usize),
    Numbers(usize),
}

impl Model {
    pub fn new(architecture: &Architecture, input: Shape, goal: OutputSpec) -> Result<Self> {
        let mut builder = Builder::new(input, matches!(architecture, Architecture::Preset { .. }));
        let (OutputSpec::Classes(wanted) | OutputSpec::Numbers(wanted)) = goal;
        let ending = match *architecture {
            Architecture::Layers { ref layers } => {
                builder.add_all(&numbered("", layers))?;
                format!("end `model.layers` with {{ type = \"linear\", features = {wanted} }}")
            }
            Architecture::Preset { preset, outputs } => {
                presets::add(&mut builder, preset, outputs.unwrap_or(wanted))?;
                "leave out `model.outputs`".into()
            }
        };
        let Shape { channels: outputs, .. } = builder.shape;
        if builder.shape.pixels() > 1 {
            return Err(does_not_fit(format!(
                "it ends in an image of {}, not in a score for each class",
                builder.shape
            ))
            .help(format_args!("flatten it, and {ending}")));
        }
        let why = match goal {
            OutputSpec::Classes(classes) if outputs < classes => {
                format!("it has {outputs} outputs, but the data has {classes} classes")
            }
            OutputSpec::Numbers(numbers) if outputs != numbers => {
                format!("it has {outputs} outputs, but a sample has {numbers} target(s)")
            }
            _ if !builder.has_parameters() => "it has no weights to train".into(),
            _ => return Ok(builder.finish()),
        };
        Err(does_not_fit(why).help(ending))
    }

    pub fn of_layers(layers: &[Layer], input: Shape, goal: OutputSpec) -> Result<Self> {
        Self::new(&Architecture::Layers { layers: layers.into() }, input, goal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Layer::{BatchNorm, GlobalPool, Relu};
    use crate::config::Preset;
    use crate::model::{Bucket, FusedNorm, Op};

    const MNIST: Shape = Shape { height: 28, width: 28, channels: 1 };
    const POOL: Layer = Layer::MaxPool { kernel: 2, stride: 2, padding: 0 };

    fn conv(channels: usize) -> Layer {
        Layer::conv(channels, 3, 1, 1)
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
        let model = Model::of_layers(&layers, MNIST, OutputSpec::Classes(10)).unwrap();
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
    fn the_norms_of_a_resnet_take_all_its_relus_sums_and_max_pooling() {
        for (preset, shortcuts) in
            [(Preset::ResNet9, 0), (Preset::ResNet18, 3), (Preset::ResNet20, 2)]
        {
            let architecture = Architecture::Preset { preset, outputs: None };
            let model = Model::new(&architecture, MNIST, OutputSpec::Classes(2)).unwrap();
            for stage in &model.stages {
                let is_left = matches!(stage.op, Op::Relu | Op::Add { .. } | Op::MaxPool(_));
                assert!(!is_left, "{stage:?}");
            }
            assert_eq!(
                model.stages.iter().filter_map(|stage| model.shortcut_norm(stage)).count(),
                shortcuts
            );
        }
    }

    #[test]
    fn an_output_that_a_block_reads_twice_is_kept() {
        let pool = Layer::MaxPool { kernel: 3, stride: 1, padding: 1 };
        let block = Layer::Residual { layers: vec![pool, BatchNorm], shortcut: Vec::new() };
        let layers = [BatchNorm, block, Relu, GlobalPool];
        let model = Model::of_layers(&layers, MNIST, OutputSpec::Classes(1)).unwrap();
        let [first, pool, last, _] = &model.stages[..] else { panic!("{:?}", model.stages) };
        assert_eq!(first.op, Op::Norm(FusedNorm::default()));
        assert!(matches!(pool.op, Op::MaxPool(_)));
        assert_eq!(last.op, Op::Norm(FusedNorm { outer_relu: true, ..FusedNorm::default() }));
        assert_eq!((last.skip, model.shortcut_norm(last)), (Some(1), None));
    }

    #[test]
    fn names_what_does_not_fit() {
        let block = |layer| Layer::Residual { layers: vec![layer], shortcut: Vec::new() };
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
            (&[Layer::Flatten, Layer::BatchNorm], "`model.layers.1` gets a flattened image"),
            (&[block(conv(2))], "`model.layers.0` would add 2x28x28 to 1x28x28"),
            (&[block(linear(2))], "`model.layers.0.layers.0` is linear"),
            (&[block(Layer::Flatten)], "has no layer that computes"),
        ] {
            let error = Model::of_layers(layers, MNIST, OutputSpec::Classes(10)).err().unwrap();
            assert!(error.text().contains(complaint), "{error}");
        }
    }
}
