//! `[model]`

use ddpl_shared::config::{Field, Section};
use ddpl_shared::error::Result;
use serde::{Deserialize, Serialize};

use super::fields::{MAX_WIDTH, MAX_WINDOW, count, either, fraction, is_default, kind, list};

const MAX_LAYERS: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelConfig {
    #[serde(flatten)]
    pub architecture: Architecture,
    pub weights: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Architecture {
    Layers { layers: Vec<Layer> },
    Preset { preset: Preset, outputs: Option<usize> },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    ResNet18,
    ResNet20,
    ResNet9,
    Mlp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Layer {
    Conv {
        channels: usize,
        kernel: usize,
        stride: usize,
        padding: usize,
        #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
        bias: bool,
    },
    BatchNorm,
    Relu,
    MaxPool {
        kernel: usize,
        stride: usize,
        #[serde(default, skip_serializing_if = "is_default")]
        padding: usize,
    },
    AvgPool {
        kernel: usize,
        stride: usize,
    },
    GlobalPool,
    Residual {
        layers: Vec<Layer>,
        shortcut: Vec<Layer>,
    },
    Flatten,
    Linear {
        features: usize,
    },
    Dropout {
        p: f64,
    },
}

fn yes() -> bool {
    true
}

pub fn read_model(model: &Section) -> Result<ModelConfig> {
    model.allow(&["layers", "preset", "outputs", "weights"])?;
    let architecture = match (either(model, ["layers", "preset"])?, model.get("outputs")) {
        ([Some(_), _], Some(outputs)) => {
            return Err(outputs.error("is for a preset").help("set `features` in the last layer"));
        }
        ([Some(layers), _], _) => Architecture::Layers { layers: read_layers(layers, false)? },
        ([_, Some(preset)], outputs) => Architecture::Preset {
            preset: match preset.choice(&["resnet18", "resnet20", "resnet9", "mlp"])? {
                "resnet18" => Preset::ResNet18,
                "resnet20" => Preset::ResNet20,
                "resnet9" => Preset::ResNet9,
                _ => Preset::Mlp,
            },
            outputs: outputs.map(count(MAX_WIDTH)).transpose()?,
        },
        _ => {
            return Err(model
                .error("the model is missing")
                .help("give `preset` or `layers` under [model]"));
        }
    };
    Ok(ModelConfig { architecture, weights: model.optional("weights", Field::path)? })
}

fn read_layers(layers: Field, is_in_block: bool) -> Result<Vec<Layer>> {
    if !(1..=MAX_LAYERS).contains(&layers.items().len()) {
        return Err(layers.error(&format!("must have from 1 to {MAX_LAYERS} layers")));
    }
    list(&layers, |layer| read_layer(&layer.section()?, is_in_block))
}

fn read_layer(layer: &Section, is_in_block: bool) -> Result<Layer> {
    let types: [(_, &[_]); 10] = [
        ("conv", &["channels", "kernel", "stride", "padding", "bias"]),
        ("batchnorm", &[]),
        ("relu", &[]),
        ("maxpool", &["kernel", "stride", "padding"]),
        ("avgpool", &["kernel", "stride"]),
        ("globalpool", &[]),
        ("residual", &["layers", "shortcut"]),
        ("flatten", &[]),
        ("linear", &["features"]),
        ("dropout", &["p"]),
    ];
    let kernel = || layer.need("kernel")?.whole(1..=MAX_WINDOW);
    let stride = |default| layer.or("stride", default, count(MAX_WINDOW));
    let padding = |most| layer.or("padding", 0, |padding| padding.whole(0..=most));
    Ok(match kind(layer, "type", &types)? {
        "conv" => Layer::Conv {
            channels: layer.need("channels")?.whole(1..=MAX_WIDTH)?,
            kernel: kernel()?,
            stride: stride(1)?,
            padding: padding(MAX_WINDOW)?,
            bias: layer.or("bias", true, Field::boolean)?,
        },
        "batchnorm" => Layer::BatchNorm,
        "relu" => Layer::Relu,
        "maxpool" => Layer::MaxPool {
            kernel: kernel()?,
            stride: stride(kernel()?)?,
            padding: padding(kernel()? / 2)?,
        },
        "avgpool" => Layer::AvgPool { kernel: kernel()?, stride: stride(kernel()?)? },
        "globalpool" => Layer::GlobalPool,
        "residual" if is_in_block => {
            return Err(layer.error("a residual block cannot be inside another"));
        }
        "residual" => Layer::Residual {
            layers: read_layers(layer.need("layers")?, true)?,
            shortcut: layer.or("shortcut", Vec::new(), |layers| match layers.items().len() {
                0 => Ok(Vec::new()),
                _ => read_layers(layers, true),
            })?,
        },
        "flatten" => Layer::Flatten,
        "linear" => Layer::Linear { features: layer.need("features")?.whole(1..=MAX_WIDTH)? },
        _ => Layer::Dropout { p: layer.or("p", 0.5, fraction)? },
    })
}

/// Short ways to write layers in code.
impl Layer {
    pub fn conv(channels: usize, kernel: usize, stride: usize, padding: usize) -> Self {
        Self::Conv { channels, kernel, stride, padding, bias: true }
    }

    /// As before a batch norm: with no bias, and padded to keep the size.
    pub fn bare_conv(channels: usize, kernel: usize, stride: usize) -> Self {
        Self::Conv { channels, kernel, stride, padding: kernel / 2, bias: false }
    }

    pub fn pool(kernel: usize, stride: usize) -> Self {
        Self::MaxPool { kernel, stride, padding: 0 }
    }

    pub fn linear(features: usize) -> Self {
        Self::Linear { features }
    }
}
