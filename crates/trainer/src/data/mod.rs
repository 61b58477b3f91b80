//! Data sets: their files, the order in which training visits them, and the way to a batch.

mod array;
mod augment;
mod cifar;
mod folder;
mod idx;
pub mod loader;
pub mod mapped;
mod memory;
mod npz;
pub mod order;
mod pickle;
mod stl10;
mod synthetic;

use std::path::{Path, PathBuf, absolute};
use std::time::Duration;

use ddpl_shared::channel;
use ddpl_shared::config::expand_path;
use ddpl_shared::error::{Error, Result};

use self::folder::Files;
use crate::config::{self, Augment, DataSource, Loss};
use crate::model::{OutputSpec, Shape};
use crate::random::Random;

pub use self::array::{Array, Element};
pub use self::augment::Draws;

const MAX_SPLIT_BYTES: usize = 1 << 36;

pub struct Dataset {
    pub name: String,
    /// The model's input has this shape. The stored images may have another.
    pub shape: Shape,
    pub element: Element,
    pub goal: OutputSpec,
    /// Empty if the files have none.
    pub class_names: Vec<String>,
    pub train: Split,
    pub test: Split,
    pub augment: Augment,
    /// For each channel, `value * scale + offset` is the model's input.
    pub scale: Vec<f32>,
    pub offset: Vec<f32>,
}

pub struct Split {
    pub inputs: Inputs,
    /// A split has either labels or numbers to predict, and the other is empty.
    pub labels: Vec<u32>,
    pub numbers: Vec<f32>,
}

pub enum Inputs {
    /// The samples run through these arrays in turn. All have the same shape and type.
    Arrays(Vec<Array>),
    Files(Files),
}

/// What a reader finds.
struct DatasetContents {
    splits: [Split; 2],
    class_names: Vec<String>,
}

impl Split {
    pub fn labelled(arrays: Vec<Array>, labels: Vec<u32>) -> Self {
        Self { inputs: Inputs::Arrays(arrays), labels, numbers: Vec::new() }
    }

    pub fn samples(&self) -> usize {
        match &self.inputs {
            Inputs::Arrays(arrays) => arrays.iter().map(|array| array.count).sum(),
            Inputs::Files(files) => files.paths.len(),
        }
    }

    /// Tells sets apart wherever they are stored. Of image files only the names count.
    pub fn fingerprint(&self) -> u32 {
        let Split { inputs, labels, numbers } = self;
        let parts: Vec<&[u8]> = match inputs {
            Inputs::Arrays(arrays) => arrays.iter().map(Array::span).collect(),
            Inputs::Files(files) => {
                files.paths.iter().map(|path| path.as_os_str().as_encoded_bytes()).collect()
            }
        };
        let targets = [bytemuck::cast_slice(labels), bytemuck::cast_slice(numbers)];
        parts.into_iter().chain(targets).fold(0, crc32c::crc32c_append)
    }

    fn first_array(&self) -> Option<&Array> {
        if let Inputs::Arrays(arrays) = &self.inputs { arrays.first() } else { None }
    }

    /// Reads one sample row by row, with channels last.
    fn read(&self, mut sample: usize) -> Result<(Shape, Vec<u8>)> {
        match &self.inputs {
            Inputs::Files(files) => files.decode(sample),
            Inputs::Arrays(arrays) => {
                let mut rest = &arrays[..];
                while sample >= rest[0].count {
                    sample -= rest[0].count;
                    rest = &rest[1..];
                }
                Ok((rest[0].shape, rest[0].read(sample)))
            }
        }
    }
}

impl Dataset {
    pub fn load(data: &config::DataConfig, augment: Augment, loss: Loss) -> Result<Self> {
        let (name, DatasetContents { splits: [train, test], class_names }) =
            find(&data.source, loss)?;
        let (stored, element) = match (train.first_array(), test.first_array()) {
            (Some(a), Some(b)) if (a.shape, a.element()) != (b.shape, b.element()) => {
                return Err(Error::input(format_args!(
                    "in {name}, training samples are {} {} but test samples are {} {}",
                    a.shape,
                    a.element(),
                    b.shape,
                    b.element()
                )));
            }
            (Some(array), _) => (array.shape, array.element()),
            (None, _) => (Shape::row(3), Element::Byte),
        };
        let shape = data.resize.map_or(stored, |[height, width]| Shape { height, width, ..stored });
        let is_image = shape.pixels() > 1 && (stored.pixels() > 1 || train.first_array().is_none());
        let scales = shape != stored || augment.resized_crop.is_some();
        if !is_image && (scales || augment != Augment::default()) {
            return Err(Error::input(format_args!("{name} has features, not images"))
                .help("leave out `data.resize` and [augment]"));
        }
        if scales && (element != Element::Byte || ![1, 3].contains(&shape.channels)) {
            return Err(Error::input(format_args!(
                "only grey and colour images of bytes can be resized, and {name} has {stored} {element}"
            ))
            .help("leave out `data.resize` and `augment.resized_crop`"));
        }
        let highest = train.labels.iter().chain(&test.labels).max().map(|&label| label as usize);
        let goal = match (&data.source, highest) {
            (&DataSource::Synthetic { classes, .. }, _) => OutputSpec::Classes(classes),
            (_, Some(highest)) => OutputSpec::Classes(class_names.len().max(highest + 1)),
            (_, None) => OutputSpec::Numbers(train.numbers.len() / train.samples()),
        };
        let is_plain_numbers = !is_image && matches!(data.source, DataSource::Npz { .. });
        let unit = if element == Element::Byte && !is_plain_numbers { 255.0 } else { 1.0 };
        let mean = per_channel("mean", &data.mean, shape.channels)?;
        let std = per_channel("std", &data.std, shape.channels)?;
        let scale = std.iter().map(|std| (1.0 / (unit * std)) as f32).collect();
        let offset = mean.iter().zip(&std).map(|(mean, std)| (-mean / std) as f32).collect();
        Ok(Self { name, shape, element, goal, class_names, train, test, augment, scale, offset })
    }

    /// The test set's files come first, since training would meet a bad one among them only after
    /// an epoch.
    fn image_files(&self) -> Vec<&Files> {
        let mut all = Vec::new();
        for split in [&self.test, &self.train] {
            if let Inputs::Files(files) = &split.inputs {
                all.push(files);
            }
        }
        all
    }

    /// Returns how many files there was no time for.
    pub fn check_images(&self, time: Duration) -> Result<usize> {
        folder::check(&self.image_files(), time)
    }

    pub fn warn_of_files_passed_over(&self) {
        let all =
            Vec::from_iter(self.image_files().into_iter().flat_map(|files| &files.passed_over));
        if let Some(first) = all.first() {
            let count = all.len();
            let name = &self.name;
            let first = first.display();
            eprintln!(
                "warning: passed over {count} file(s) in {name} for their extensions, such as {first}"
            );
        }
    }

    pub fn sample_bytes(&self) -> usize {
        self.shape.size() * self.element.bytes()
    }

    /// All of a split's inputs, if a backend can take them as they are stored.
    pub fn ready<'a>(&self, split: &'a Split) -> Option<&'a [u8]> {
        let is_augmented = std::ptr::eq(split, &self.train) && self.augment != Augment::default();
        match &split.inputs {
            Inputs::Arrays(all)
                if all.len() == 1 && all[0].shape == self.shape && !is_augmented =>
            {
                all[0].packed()
            }
            _ => None,
        }
    }

    /// Whether a device may keep a split, and need only [`Draws`] to make a batch of it.
    pub fn can_reside(&self, split: &Split) -> bool {
        let is_scaled = std::ptr::eq(split, &self.train) && self.augment.resized_crop.is_some();
        split.first_array().is_some_and(|array| array.shape == self.shape) && !is_scaled
    }

    /// For each channel, the stored value that the model sees as zero, or the nearest byte.
    pub fn means(&self) -> impl Iterator<Item = f32> {
        let exact = self.offset.iter().zip(&self.scale).map(|(offset, scale)| -offset / scale);
        exact.map(
            |mean| if self.element == Element::Byte { (mean.round() as u8).into() } else { mean },
        )
    }

    /// One sample as a backend takes it. Training gives it a stream of its own.
    fn prepare(&self, split: &Split, sample: usize, random: Option<Random>) -> Result<Vec<u8>> {
        let (shape, bytes) = split.read(sample)?;
        Ok(augment::apply(self, shape, bytes, random))
    }
}

fn find(source: &DataSource, loss: Loss) -> Result<(String, DatasetContents)> {
    let from =
        |path: &str, fetched: Option<&str>, read: &dyn Fn(&Path) -> Result<DatasetContents>| {
            let path = expand_path(path).map_err(Error::input)?;
            let path = in_staged_copy(&path).unwrap_or(path);
            let shown = path.display().to_string();
            if let Err(why) = path.metadata() {
                let error = Error::input(format_args!("cannot read the data {shown}: {why}"))
                    .caused_by(&why);
                return Err(error.help(match fetched {
                Some(name) => format!(
                    "check `data.path`, or download it on a login node: ddpl fetch {name} {shown}"
                ),
                None => "check `data.path`".into(),
            }));
            }
            Ok((shown, read(&path)?))
        };
    let fetch_name = |path: &str, sign, marked, other| {
        let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
        Some(if name.to_lowercase().replace('-', "").contains(sign) { marked } else { other })
    };
    match source {
        DataSource::Idx { path } => {
            from(path, fetch_name(path, "fashion", "fashion-mnist", "mnist"), &idx::load)
        }
        DataSource::Cifar { path } => {
            from(path, fetch_name(path, "cifar100", "cifar100", "cifar10"), &cifar::load)
        }
        DataSource::Stl10 { path } => from(path, Some("stl10"), &stl10::load),
        DataSource::Images { path } => from(path, None, &folder::load),
        DataSource::Npz { path, arrays, layout } => {
            from(path, None, &|path| npz::load(path, arrays.as_ref(), *layout, loss))
        }
        &DataSource::Synthetic { train_samples, test_samples, classes, shape } => {
            let [channels, height, width] = shape;
            let counts = [train_samples, test_samples];
            let splits = synthetic::generate(Shape { height, width, channels }, classes, counts)?;
            Ok(("synthetic data".into(), DatasetContents { splits, class_names: Vec::new() }))
        }
    }
}

/// Finds the node's own copy of a path that is at or below that of `--stage`.
fn in_staged_copy(path: &Path) -> Option<PathBuf> {
    let [copy, source] = [channel::env::STAGED, channel::env::STAGED_FROM].map(std::env::var_os);
    let path = absolute(path).ok()?;
    let inner = path.strip_prefix(absolute(source?).ok()?).ok()?;
    Some(Path::new(&copy?).components().chain(inner.components()).collect())
}

/// The one directory that `is_wanted`: `path` itself, or one that is directly in it.
fn locate(path: &Path, what: &str, is_wanted: impl Fn(&Path) -> bool) -> Result<PathBuf> {
    if is_wanted(path) {
        return Ok(path.into());
    }
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut inside: Vec<_> =
        entries.map(|entry| entry.path()).filter(|inner| is_wanted(inner)).collect();
    inside.sort();
    match &inside[..] {
        [only] => Ok(only.clone()),
        [] => Err(Error::input(format_args!("{} has no {what}", path.display()))
            .help("check `data.path`, or download the data set on a login node with `ddpl fetch`")),
        [first, second, ..] => {
            let (path, first, second) = (path.display(), first.display(), second.display());
            Err(Error::input(format_args!("{path} holds more than one data set"))
                .help(format_args!("set `data.path` to one, such as {first} or {second}")))
        }
    }
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::input(format_args!("{} is damaged: {why}", path.display()))
        .help("download or copy the file again")
}

/// A file of one name a line, which a data set can do without.
fn read_names(path: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.split_whitespace().map(String::from).collect()
}

fn per_channel(key: &str, values: &[f64], channels: usize) -> Result<Vec<f64>> {
    match *values {
        [value] => Ok(vec![value; channels]),
        _ if values.len() == channels => Ok(values.to_vec()),
        _ => Err(Error::input(format_args!(
            "`data.{key}` has {} values, but the data has {channels} channel(s) or feature(s)",
            values.len()
        ))
        .help("give one value, or one for each")),
    }
}
