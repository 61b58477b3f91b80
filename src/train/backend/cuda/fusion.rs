//! Which of a model's stages the kernels of a batch norm take over.

use crate::train::model::{Model, Op, Stage, Window};

/// A position in the window is kept in 8 bits.
const MAX_POOL_KERNEL: usize = 16;

/// `relu(relu(norm(pool(x))) + norm(skip))`, with any part but the first norm left out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FusedNorm {
    pub pool: Option<Window>,
    pub inner_relu: bool,
    /// The activation that is added.
    pub skip: Option<usize>,
    /// The stage that would have made that one: the norm that ends a shortcut.
    pub skip_norm: Option<usize>,
    pub outer_relu: bool,
    /// The activation that it makes.
    pub output: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FusionRole {
    Plain,
    Norm(FusedNorm),
    /// A norm does its work, and its output may never exist.
    Absorbed,
}

pub fn has_one_reader(model: &Model, activation: usize) -> bool {
    let reads = model.stages.iter().flat_map(|stage| [Some(stage.from), stage.skip]);
    reads.filter(|&read| read == Some(activation)).count() == 1
}

/// One for each stage.
pub fn roles(model: &Model) -> Vec<FusionRole> {
    let mut roles = vec![FusionRole::Plain; model.stages.len()];
    for (index, stage) in model.stages.iter().enumerate() {
        let Op::Norm { relu } = stage.op else { continue };
        let alone = FusedNorm { inner_relu: relu, output: index + 1, ..FusedNorm::default() };
        let with_next = FusedNorm { output: index + 2, ..alone };
        let next = model.stages.get(index + 1);
        let next = next.filter(|next| next.from == index + 1 && has_one_reader(model, index + 1));
        let fused = match (stage.skip, next) {
            (Some(skip), _) => {
                let skip_norm = skip.checked_sub(1).filter(|&maker| {
                    matches!(
                        model.stages[maker],
                        Stage { op: Op::Norm { relu: false }, skip: None, .. }
                    ) && has_one_reader(model, skip)
                });
                FusedNorm {
                    inner_relu: false,
                    skip: Some(skip),
                    skip_norm,
                    outer_relu: relu,
                    ..alone
                }
            }
            (_, Some(&Stage { op: Op::Add { relu: outer_relu }, skip, .. })) => {
                FusedNorm { skip, outer_relu, ..with_next }
            }
            (_, Some(&Stage { op: Op::MaxPool(window), .. }))
                if window.kernel <= MAX_POOL_KERNEL =>
            {
                FusedNorm { pool: Some(window), ..with_next }
            }
            _ => alone,
        };
        roles[index + 1..fused.output].fill(FusionRole::Absorbed);
        roles[index] = FusionRole::Norm(fused);
        if let Some(absorbed) = fused.skip_norm {
            roles[absorbed] = FusionRole::Absorbed;
        }
    }
    roles
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::config::Layer::{self, BatchNorm, GlobalPool, Relu};
    use crate::train::config::{Architecture, Preset};
    use crate::train::model::{OutputSpec, Shape};

    const IMAGE: Shape = Shape { height: 32, width: 32, channels: 3 };

    #[test]
    fn only_products_and_the_last_pooling_of_a_resnet_stay_on_their_own() {
        for preset in [Preset::ResNet9, Preset::ResNet18, Preset::ResNet20] {
            let architecture = Architecture::Preset { preset, outputs: None };
            let model = Model::new(&architecture, IMAGE, OutputSpec::Classes(2)).unwrap();
            for (stage, role) in model.stages.iter().zip(roles(&model)) {
                let is_alone =
                    matches!(stage.op, Op::Conv { .. } | Op::Linear { .. } | Op::AvgPool { .. });
                assert_eq!(role == FusionRole::Plain, is_alone, "{stage:?}");
            }
        }
    }

    #[test]
    fn an_output_that_a_block_reads_twice_is_kept() {
        let pool = Layer::MaxPool { kernel: 3, stride: 1, padding: 1 };
        let block = Layer::Residual { layers: vec![pool, BatchNorm], shortcut: Vec::new() };
        let layers = [BatchNorm, block, Relu, GlobalPool];
        let roles = roles(&Model::of_layers(&layers, IMAGE, OutputSpec::Classes(2)).unwrap());
        let first = FusedNorm { output: 1, ..FusedNorm::default() };
        let second = FusedNorm { skip: Some(1), outer_relu: true, output: 3, ..first };
        assert_eq!(
            roles,
            [
                FusionRole::Norm(first),
                FusionRole::Plain,
                FusionRole::Norm(second),
                FusionRole::Plain
            ]
        );
    }
}
