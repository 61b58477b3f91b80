//! The ready-made models. Their tensors' names are part of the stored formats.

use ddpl_shared::error::Result;

use super::builder::{Builder, NamedLayer, numbered};
use crate::config::Layer::{self, BatchNorm, Flatten, GlobalPool, Relu};
use crate::config::Preset;

const MLP_WIDTH: usize = 256;

pub fn add(builder: &mut Builder, preset: Preset, outputs: usize) -> Result<()> {
    let head = Layer::linear(outputs);
    let layers = match preset {
        Preset::ResNet18 => {
            let pool = Layer::MaxPool { kernel: 3, stride: 2, padding: 1 };
            let stem = [Layer::bare_conv(64, 7, 2), BatchNorm, Relu, pool];
            return resnet(builder, &stem, &[64, 128, 256, 512], 2, head);
        }
        Preset::ResNet20 => {
            let stem = [Layer::bare_conv(16, 3, 1), BatchNorm, Relu];
            return resnet(builder, &stem, &[16, 32, 64], 3, head);
        }
        Preset::ResNet9 => {
            let unit = |channels| vec![Layer::bare_conv(channels, 3, 1), BatchNorm, Relu];
            let pooled = |channels| [unit(channels), vec![Layer::pool(2, 2)]].concat();
            let block = |channels| {
                let layers = [unit(channels), unit(channels)].concat();
                vec![Layer::Residual { layers, shortcut: Vec::new() }]
            };
            let end = vec![GlobalPool, Flatten, head];
            [unit(64), pooled(128), block(128), pooled(256), pooled(512), block(512), end].concat()
        }
        Preset::Mlp => {
            vec![Flatten, Layer::linear(MLP_WIDTH), Relu, Layer::linear(MLP_WIDTH), Relu, head]
        }
    };
    builder.add_all(&numbered("", &layers))
}

fn named(prefix: &str, names: &[&str], layers: &[Layer]) -> Vec<NamedLayer> {
    names.iter().map(|name| format!("{prefix}{name}")).zip(layers.iter().cloned()).collect()
}

/// Builds torchvision's ResNet of basic blocks, under its names, so that its weights load.
fn resnet(
    builder: &mut Builder,
    stem: &[Layer],
    widths: &[usize],
    blocks: usize,
    head: Layer,
) -> Result<()> {
    builder.scales_by_fan_out = true;
    builder.add_all(&named("", &["conv1", "bn1", "relu", "maxpool"], stem))?;
    for (group, &width) in (1..).zip(widths) {
        for block in 0..blocks {
            let name = format!("layer{group}.{block}");
            let stride = if group > 1 && block == 0 { 2 } else { 1 };
            let conv = |stride| Layer::bare_conv(width, 3, stride);
            let body = [conv(stride), BatchNorm, Relu, conv(1), BatchNorm];
            let projection = [Layer::bare_conv(width, 1, stride), BatchNorm];
            builder.add_block(
                &name,
                &named(&name, &[".conv1", ".bn1", ".relu", ".conv2", ".bn2"], &body),
                &numbered(
                    &format!("{name}.downsample."),
                    if stride > 1 { &projection } else { &[] },
                ),
            )?;
            builder.add_all(&[(name, Relu)])?;
        }
    }
    builder.add_all(&named("", &["avgpool", "flatten", "fc"], &[GlobalPool, Flatten, head]))
}
