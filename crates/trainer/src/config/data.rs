//! `[data]` and `[augment]`

use ddpl_shared::config::{Field, Section};
use ddpl_shared::error::Result;
use serde::{Deserialize, Serialize};

use super::fields::{MAX_COUNT, MAX_WINDOW, count, exactly, is_default, kind, list, positive};

/// What models that were trained on ImageNet expect.
const PHOTO_SIZE: usize = 224;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataConfig {
    #[serde(flatten)]
    pub source: DataSource,
    /// Height and width.
    pub resize: Option<[usize; 2]>,
    /// One value, or one for each channel.
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "format", rename_all = "lowercase")]
pub enum DataSource {
    Idx { path: String },
    Cifar { path: String },
    Stl10 { path: String },
    Images { path: String },
    Npz { path: String, arrays: Option<[String; 4]>, layout: Option<ImageLayout> },
    Synthetic { train_samples: usize, test_samples: usize, classes: usize, shape: [usize; 3] },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ImageLayout {
    Nchw,
    Nhwc,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Augment {
    /// The least and the greatest share of the image's area.
    pub resized_crop: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "is_default")]
    pub crop_padding: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub flip: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub cutout: usize,
}

pub fn read_data(data: &Section) -> Result<DataConfig> {
    let and_common = |keys: &[&'static str]| [keys, &["mean", "std", "resize"]].concat();
    let of_files = &and_common(&["path"]);
    let formats: [(_, &[_]); 6] = [
        ("idx", of_files),
        ("cifar", of_files),
        ("stl10", of_files),
        ("images", of_files),
        ("npz", &and_common(&["path", "arrays", "layout"])),
        ("synthetic", &and_common(&["train_samples", "test_samples", "classes", "shape"])),
    ];
    let path = || data.need("path")?.path();
    let source = match kind(data, "format", &formats)? {
        "idx" => DataSource::Idx { path: path()? },
        "cifar" => DataSource::Cifar { path: path()? },
        "stl10" => DataSource::Stl10 { path: path()? },
        "images" => DataSource::Images { path: path()? },
        "npz" => DataSource::Npz {
            path: path()?,
            arrays: data.optional("arrays", |arrays| {
                let form = "four names: training inputs and targets, then test inputs and targets";
                exactly(arrays, form, |name| name.parsed(|text| Ok(text.into())))
            })?,
            layout: data.optional("layout", |layout| {
                let is_first = layout.choice(&["nchw", "nhwc"])? == "nchw";
                Ok(if is_first { ImageLayout::Nchw } else { ImageLayout::Nhwc })
            })?,
        },
        _ => DataSource::Synthetic {
            train_samples: data.or("train_samples", 8192, count(MAX_COUNT))?,
            test_samples: data.or("test_samples", 1024, count(MAX_COUNT))?,
            classes: data.or("classes", 10, |classes| classes.whole(2..=1000))?,
            shape: data.or("shape", [1, 28, 28], |shape| {
                exactly(shape, "[channels, height, width]", count(MAX_WINDOW))
            })?,
        },
    };
    let resize = data.optional("resize", |size| match *list(&size, count(MAX_WINDOW))? {
        [side] => Ok([side; 2]),
        [height, width] => Ok([height, width]),
        _ => Err(size.error("must be a number, or [height, width]")),
    })?;
    Ok(DataConfig {
        resize: resize.or(matches!(source, DataSource::Images { .. }).then_some([PHOTO_SIZE; 2])),
        source,
        mean: data.or("mean", vec![0.0], |mean| {
            list(&mean, |value| value.number("a number", |_| true))
        })?,
        std: data.or("std", vec![1.0], |std| list(&std, positive))?,
    })
}

pub fn read_augment(augment: &Section) -> Result<Augment> {
    augment.allow(&["resized_crop", "crop_padding", "flip", "cutout"])?;
    let pixels = |key| augment.or(key, 0, |field| field.whole(0..=MAX_WINDOW));
    let share =
        |field: Field| field.number("above 0 and at most 1", |share| share > 0.0 && share <= 1.0);
    Ok(Augment {
        resized_crop: augment.optional("resized_crop", |range| match *list(&range, share)? {
            [least, most] if least <= most => Ok([least, most]),
            _ => Err(range.error("must be [least, most], as in [0.08, 1]")),
        })?,
        crop_padding: pixels("crop_padding")?,
        flip: augment.or("flip", false, Field::boolean)?,
        cutout: pixels("cutout")?,
    })
}
