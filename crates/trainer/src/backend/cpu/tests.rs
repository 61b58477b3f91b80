//! Every kernel, on every tile shape, against plain loops in double precision.

use super::*;
use crate::collective::SingleRank;
use crate::config::{DataConfig, DataSource, Layer, Loss, Optimizer};
use crate::model::{Model, Shape, Window};
use crate::random::{Purpose, Random};

/// One layer as a list of `output += coefficient * input`, where the coefficient is a weight or 1.
/// Read backwards, the same list gives both gradients.
struct ReferenceLayer {
    outputs: usize,
    /// Output, input (none for a bias), weight.
    links: Vec<(usize, Option<usize>, Option<usize>)>,
}

/// For one output pixel, the input pixel under each position of the window.
fn under(
    window: Window,
    input: Shape,
    output: Shape,
    pixel: usize,
) -> impl Iterator<Item = (usize, usize)> {
    (0..window.kernel * window.kernel).filter_map(move |tap| {
        let y = (pixel / output.width * window.stride + tap / window.kernel)
            .checked_sub(window.padding)?;
        let x = (pixel % output.width * window.stride + tap % window.kernel)
            .checked_sub(window.padding)?;
        (y < input.height && x < input.width).then_some((tap, y * input.width + x))
    })
}

fn wire(layer: &Layer, x: &[f64], shape: &mut Shape, first_weight: &mut usize) -> ReferenceLayer {
    let input = *shape;
    let mut links = Vec::new();
    match *layer {
        Layer::Conv { channels, kernel, stride, padding, bias } => {
            let window = Window { kernel, stride, padding };
            *shape = window.slide(input, channels);
            let filter = kernel * kernel * input.channels;
            for out in 0..shape.size() {
                for (tap, pixel) in under(window, input, *shape, out / channels) {
                    let weights = *first_weight + out % channels * filter + tap * input.channels;
                    links.extend(
                        (0..input.channels)
                            .map(|c| (out, Some(pixel * input.channels + c), Some(weights + c))),
                    );
                }
                links.extend(bias.then_some((
                    out,
                    None,
                    Some(*first_weight + channels * filter + out % channels),
                )));
            }
            *first_weight += channels * (filter + usize::from(bias));
        }
        Layer::Linear { features } => {
            *shape = Shape { height: 1, width: 1, channels: features };
            for out in 0..features {
                links.extend(
                    (0..x.len()).map(|i| (out, Some(i), Some(*first_weight + out * x.len() + i))),
                );
                links.push((out, None, Some(*first_weight + features * x.len() + out)));
            }
            *first_weight += features * (x.len() + 1);
        }
        Layer::MaxPool { kernel, stride, padding } => {
            let window = Window { kernel, stride, padding };
            let channels = input.channels;
            *shape = window.slide(input, channels);
            for out in 0..shape.size() {
                let candidates = under(window, input, *shape, out / channels)
                    .map(|(_, pixel)| pixel * channels + out % channels);
                links.push((
                    out,
                    candidates.reduce(|best, i| if x[i] > x[best] { i } else { best }),
                    None,
                ));
            }
        }
        Layer::Relu => {
            links.extend((0..x.len()).filter(|&i| x[i] > 0.0).map(|i| (i, Some(i), None)))
        }
        Layer::Flatten => links.extend((0..x.len()).map(|i| (i, Some(i), None))),
        _ => unreachable!("those are compared with PyTorch"),
    }
    ReferenceLayer { outputs: shape.size(), links }
}

/// Adds one sample's gradient to `gradients` and returns its loss.
fn reference(
    layers: &[Layer],
    data: &Dataset,
    sample: usize,
    weights: &[f32],
    gradients: &mut [f64],
) -> f64 {
    let weight = |index: Option<usize>| index.map_or(1.0, |index| f64::from(weights[index]));
    let pixels =
        &data.ready(&data.train).unwrap()[sample * data.shape.size()..][..data.shape.size()];
    let mut x: Vec<_> =
        pixels.iter().map(|&pixel| (f64::from(pixel) / 255.0 - 0.5) / 0.25).collect();
    let mut shape = data.shape;
    let mut first_weight = 0;
    let mut tape = Vec::new();
    for layer in layers {
        let wiring = wire(layer, &x, &mut shape, &mut first_weight);
        let mut y = vec![0.0; wiring.outputs];
        wiring.links.iter().for_each(|&(out, i, w)| y[out] += weight(w) * i.map_or(1.0, |i| x[i]));
        tape.push((wiring, std::mem::replace(&mut x, y)));
    }
    let label = data.train.labels[sample] as usize;
    let sum = x.iter().map(|score| score.exp()).sum::<f64>();
    let mut dy: Vec<_> = x
        .iter()
        .enumerate()
        .map(|(class, score)| score.exp() / sum - f64::from(class == label))
        .collect();
    for (wiring, x) in tape.iter().rev() {
        let mut dx = vec![0.0; x.len()];
        for &(out, i, w) in &wiring.links {
            i.inspect(|&i| dx[i] += dy[out] * weight(w));
            w.inspect(|&w| gradients[w] += dy[out] * i.map_or(1.0, |i| x[i]));
        }
        dy = dx;
    }
    sum.ln() - x[label]
}

fn dataset(shape: [usize; 3]) -> Dataset {
    let source = DataSource::Synthetic { train_samples: 40, test_samples: 1, classes: 3, shape };
    Dataset::load(
        &DataConfig { source, resize: None, mean: vec![0.5], std: vec![0.25] },
        Default::default(),
        Loss::CrossEntropy,
    )
    .unwrap()
}

fn loss_and_gradients(isa: Isa, model: &Model, data: &Dataset, samples: &[u32]) -> (f64, Vec<f32>) {
    // With no momentum, the buffer holds the last gradient.
    let optimizer = Optimizer::Sgd { lr: 0.0, momentum: 0.0, nesterov: false, weight_decay: 0.0 };
    let state = TrainingState::new(model, &optimizer, model.random_weights(1));
    let mut cpu = CpuBackend::new(isa, Workload::plain(model, data, optimizer, 40), state).unwrap();
    let training = Some(Training {
        augment: Random::new(0, Purpose::Augment),
        step: 1,
        ends_step: true,
        lr: 0.0,
        dropout: Random::new(0, Purpose::Dropout),
        loss_weight: 1.0,
    });
    // The first batch leaves its traces in every buffer.
    for samples in [&[9, 8, 7, 6, 5, 4, 3], samples] {
        cpu.take_totals().unwrap();
        cpu.run(
            &Batch { split: &data.train, samples, inputs: &[], training },
            &mut SingleRank::default(),
        )
        .unwrap();
    }
    (cpu.take_totals().unwrap().loss, cpu.export().unwrap().moments.remove(0))
}

fn check(layers: &[Layer], shape: [usize; 3], samples: u32) {
    let data = dataset(shape);
    let model = Model::of_layers(layers, data.shape, data.goal).unwrap();
    let weights = model.random_weights(1);
    let mut expected = vec![0.0; model.parameter_count()];
    let expected_loss: f64 = (0..samples as usize)
        .map(|sample| reference(layers, &data, sample, &weights, &mut expected))
        .sum();
    for isa in [Isa::detect(), Isa::Portable, Isa::Wide] {
        let (loss, gradients) =
            loss_and_gradients(isa, &model, &data, &(0..samples).collect::<Vec<_>>());
        assert!(
            (loss - expected_loss).abs() <= 1e-5 * expected_loss,
            "{isa:?} {layers:?}: {loss} against {expected_loss}"
        );
        for parameter in &model.parameters {
            let scale = expected[parameter.range.clone()]
                .iter()
                .fold(0.0, |largest, value| value.abs().max(largest));
            for at in parameter.range.clone() {
                let (found, expected) = (f64::from(gradients[at]), expected[at]);
                assert!(
                    (found - expected).abs() <= 1e-4 * scale,
                    "{isa:?} {layers:?} {}: {found} against {expected}",
                    parameter.name
                );
            }
        }
    }
}

fn conv(channels: usize, kernel: usize, stride: usize, padding: usize) -> Layer {
    Layer::conv(channels, kernel, stride, padding)
}

fn pool(kernel: usize, stride: usize) -> Layer {
    Layer::pool(kernel, stride)
}

fn classifier(body: &[Layer]) -> Vec<Layer> {
    [
        body,
        &[
            Layer::Flatten,
            Layer::Linear { features: 35 },
            Layer::Relu,
            Layer::Linear { features: 3 },
        ],
    ]
    .concat()
}

#[test]
fn pooled_convolutions_match_the_reference() {
    check(
        &classifier(&[
            conv(32, 3, 1, 1),
            Layer::Relu,
            pool(2, 2),
            conv(40, 3, 1, 1),
            Layer::Relu,
            pool(2, 2),
        ]),
        [1, 10, 9],
        11,
    );
    // Six rows of this patch span as many values as six whole lines.
    check(&classifier(&[conv(4, 6, 1, 0), pool(2, 2)]), [1, 8, 18], 2);
    check(&classifier(&[conv(16, 1, 1, 0), conv(7, 5, 2, 2), pool(2, 3)]), [3, 9, 11], 3);
    check(
        &classifier(&[conv(16, 1, 1, 0), conv(17, 3, 1, 0), pool(3, 1), Layer::Relu]),
        [2, 8, 8],
        3,
    );
}

#[test]
fn winograd_convolutions_match_the_reference() {
    check(&classifier(&[conv(16, 1, 1, 0), conv(24, 3, 1, 0), conv(16, 3, 1, 2)]), [1, 10, 16], 2);
    check(
        &classifier(&[conv(16, 3, 1, 1), conv(104, 3, 1, 1), pool(3, 2), Layer::Relu]),
        [1, 8, 6],
        2,
    );
}

#[test]
fn strided_and_bare_convolutions_match_the_reference() {
    let bare = Layer::bare_conv;
    check(
        &classifier(&[bare(16, 7, 2), Layer::Relu, bare(48, 3, 1), bare(32, 3, 2)]),
        [3, 13, 22],
        9,
    );
    check(
        &classifier(&[bare(32, 1, 1), conv(16, 3, 1, 0), conv(16, 3, 1, 2), bare(16, 1, 2)]),
        [1, 5, 5],
        40,
    );
    // Deeper than a panel, with more channels than a list has bits.
    check(
        &classifier(&[bare(144, 1, 1), bare(144, 3, 1), bare(70, 3, 1), pool(2, 2)]),
        [1, 3, 3],
        2,
    );
    // One image has more tiles than a block.
    let padded_pool = Layer::MaxPool { kernel: 3, stride: 2, padding: 1 };
    check(&classifier(&[bare(16, 3, 1), bare(16, 3, 1), padded_pool]), [1, 41, 39], 1);
}

#[test]
fn unfused_layers_match_the_reference() {
    check(
        &classifier(&[
            Layer::Relu,
            pool(2, 1),
            conv(5, 3, 1, 1),
            pool(2, 2),
            pool(2, 1),
            Layer::Relu,
        ]),
        [2, 9, 9],
        40,
    );
    check(&classifier(&[]), [1, 90, 90], 2);
}

#[test]
fn an_empty_batch_has_no_gradient() {
    check(&classifier(&[conv(4, 3, 1, 1)]), [1, 5, 5], 0);
}

#[test]
fn random_convolutions_match_the_reference() {
    for seed in 0..30 {
        let mut random = Random::new(seed, Purpose::Synthetic);
        let mut layers = Vec::new();
        for _ in 0..2 {
            layers.push(conv(
                [1, 3, 8, 16, 33][random.below(5)],
                1 + random.below(3),
                1 + random.below(2),
                random.below(4),
            ));
            layers.extend(
                [Layer::Relu, pool(2, 1 + random.below(2))]
                    .into_iter()
                    .filter(|_| random.below(2) == 0),
            );
        }
        check(&classifier(&layers), [1 + random.below(3), 19, 20], 1 + random.below(2) as u32);
    }
}

#[test]
fn fusing_layers_with_a_norm_changes_nothing() {
    use Layer::{BatchNorm, Relu};
    let data = dataset([2, 9, 10]);
    let [fused, apart] = [&[][..], &[Layer::Dropout { p: 0.0 }]].map(|gap| {
        let chain = |layers: &[Layer]| {
            Vec::from_iter(layers.iter().flat_map(|layer| [layer].into_iter().chain(gap)).cloned())
        };
        let block =
            |layers, shortcut| Layer::Residual { layers: chain(layers), shortcut: chain(shortcut) };
        let (wide, narrow) = (Layer::bare_conv(16, 3, 1), Layer::bare_conv(5, 3, 1));
        let body = chain(&[
            BatchNorm,
            Relu,
            Layer::MaxPool { kernel: 3, stride: 1, padding: 1 },
            block(&[wide.clone(), BatchNorm, Relu, wide.clone(), BatchNorm], &[wide, BatchNorm]),
            Relu,
            block(&[conv(16, 3, 1, 2), pool(3, 1), BatchNorm, Relu], &[]),
            narrow.clone(),
            BatchNorm,
            narrow,
            BatchNorm,
            pool(2, 2),
            Relu,
        ]);
        let model = Model::of_layers(&classifier(&body), data.shape, data.goal).unwrap();
        (model.stages.len(), loss_and_gradients(Isa::detect(), &model, &data, &[0, 1, 2, 3, 4]))
    });
    let (stages, (loss, gradients)) = fused;
    let (more_stages, (expected_loss, expected)) = apart;
    assert!(2 * stages < more_stages);
    assert!((loss - expected_loss).abs() < 1e-6 * expected_loss, "{loss} against {expected_loss}");
    let scale = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (at, (found, expected)) in gradients.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() < 1e-5 * scale, "{at}: {found} against {expected}");
    }
}

#[test]
fn results_depend_on_neither_threads_nor_vector_width() {
    let data = dataset([1, 12, 12]);
    let layers = classifier(&[
        conv(16, 3, 1, 1),
        Layer::Dropout { p: 0.3 },
        Layer::Residual {
            layers: vec![Layer::bare_conv(16, 3, 1), Layer::BatchNorm],
            shortcut: Vec::new(),
        },
        Layer::bare_conv(48, 3, 2),
        Layer::bare_conv(48, 3, 1),
        Layer::BatchNorm,
        conv(32, 3, 1, 1),
        Layer::Relu,
        pool(2, 2),
        Layer::BatchNorm,
        pool(2, 1),
    ]);
    let model = Model::of_layers(&layers, data.shape, data.goal).unwrap();
    let [one, three, nine] = [1, 3, 9].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| {
            loss_and_gradients(Isa::detect(), &model, &data, &(0..37).collect::<Vec<_>>())
        })
    });
    assert!(one == three && one == nine);
    // Without fused multiply-add, the portable kernels round differently.
    let wide = loss_and_gradients(Isa::Wide, &model, &data, &(0..37).collect::<Vec<_>>());
    assert!(matches!(Isa::detect(), Isa::Portable) || one == wide);
}
