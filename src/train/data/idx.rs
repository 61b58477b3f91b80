//! The IDX files of MNIST and its relatives.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

use super::{MAX_SPLIT_BYTES, Split};
use crate::error::{Context, Error, Result};
use crate::train::model::Shape;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;
const TRAIN: &[&str] = &["train"];
const TEST: &[&str] = &["t10k", "test"];
const IMAGES: (&str, &str) = ("images", "idx3");
const LABELS: (&str, &str) = ("labels", "idx1");

/// The shape of an image, and the training and test sets.
pub fn load(path: &Path) -> Result<(Shape, [Split; 2])> {
    let directory = locate(path)?;
    let (shape, train) = load_split(&directory, TRAIN)?;
    let (test_shape, test) = load_split(&directory, TEST)?;
    if shape != test_shape {
        let place = directory.display();
        return Err(Error::input(format_args!(
            "in {place}, training images are {shape} but test images are {test_shape}"
        )));
    }
    Ok((shape, [train, test]))
}

/// Accepts the directory of the files, torchvision's `FashionMNIST/`, or the root above that.
fn locate(path: &Path) -> Result<PathBuf> {
    let has_data = |directory: &PathBuf| {
        [IMAGES, LABELS].iter().any(|&kind| find(directory, TRAIN, kind).is_ok())
    };
    let entries = fs::read_dir(path)
        .or_input(format_args!("cannot read the data directory {}", path.display()))
        .map_err(|error| {
            error.help("set `data.path` to the directory that holds train-images-idx3-ubyte")
        })?;
    if let Some(directory) = [path.to_owned(), path.join("raw")].into_iter().find(has_data) {
        return Ok(directory);
    }
    let mut nested: Vec<_> =
        entries.flatten().map(|entry| entry.path().join("raw")).filter(has_data).collect();
    nested.sort();
    match nested.as_slice() {
        [] => Ok(path.to_owned()),
        [only] => Ok(only.clone()),
        [first, second, ..] => {
            Err(Error::input(format_args!("{} holds more than one data set", path.display())).help(
                format_args!(
                    "set `data.path` to one, such as {} or {}",
                    first.display(),
                    second.display()
                ),
            ))
        }
    }
}

fn find(directory: &Path, prefixes: &[&str], (content, rank): (&str, &str)) -> Result<PathBuf> {
    let spellings = |prefix| {
        [("-", ""), (".", ""), ("-", ".gz"), (".", ".gz")]
            .map(|(dash, gz)| format!("{prefix}-{content}{dash}{rank}-ubyte{gz}"))
    };
    let mut candidates = prefixes.iter().flat_map(spellings).map(|name| directory.join(name));
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        Error::input(format_args!("{} has no {}-{content}-{rank}-ubyte", directory.display(), prefixes[0]))
            .note(format_args!("also looked for it gzipped, and with `.{rank}` in the name"))
            .help("check `data.path`; an IDX data set is four files: images and labels, for training and for test")
    })
}

fn load_split(directory: &Path, prefixes: &[&str]) -> Result<(Shape, Split)> {
    let (images_path, labels_path) =
        (find(directory, prefixes, IMAGES)?, find(directory, prefixes, LABELS)?);
    let (image_sizes, pixels) = read_file(&images_path)?;
    let (label_sizes, labels) = read_file(&labels_path)?;
    let (images_path, labels_path) = (images_path.display(), labels_path.display());
    let (count, shape) = match *image_sizes {
        [count, height, width] => (count, Shape { height, width, channels: 1 }),
        [count, height, width, channels] => (count, Shape { height, width, channels }),
        _ => {
            return Err(Error::input(format_args!(
                "{images_path} does not hold images: its shape is {image_sizes:?}"
            )));
        }
    };
    if label_sizes != [count] {
        return Err(Error::input(format_args!(
            "{images_path} has {count} images, but the shape of {labels_path} is {label_sizes:?}"
        ))
        .help("check that both files are from the same data set"));
    }
    Ok((shape, Split { pixels, labels: labels.into_iter().map(u32::from).collect() }))
}

fn read_file(path: &Path) -> Result<(Vec<usize>, Vec<u8>)> {
    let read = || {
        let mut file = BufReader::new(File::open(path)?);
        // By content, not by name: browsers unpack downloads and keep the `.gz`.
        if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
            parse(MultiGzDecoder::new(file))
        } else {
            parse(file)
        }
    };
    read().map_err(|cause| {
        let error = match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::input(format_args!("{} is cut off: {cause}", path.display()))
            }
            _ => Error::input(format_args!("cannot read {}: {cause}", path.display())),
        };
        if cause.raw_os_error().is_some() {
            error
        } else {
            error.help("download or copy the file again")
        }
    })
}

fn parse(mut reader: impl Read) -> io::Result<(Vec<usize>, Vec<u8>)> {
    let mut word = || {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| bytes)
    };
    let [0, 0, element_type, rank @ 1..=4] = word()? else {
        return Err(io::Error::other("it is not an IDX file"));
    };
    if element_type != UNSIGNED_BYTES {
        return Err(io::Error::other(format!(
            "its element type is {element_type:#04x}, and ddpl reads only unsigned bytes"
        )));
    }
    let sizes = (0..rank)
        .map(|_| Ok(u32::from_be_bytes(word()?) as usize))
        .collect::<io::Result<Vec<_>>>()?;
    let promised = sizes.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
    let Some(promised @ 1..=MAX_SPLIT_BYTES) = promised else {
        return Err(io::Error::other(format!(
            "its shape {sizes:?} is empty or over the limit of 64 GiB"
        )));
    };
    // Grows with what is really there, so a false header allocates nothing.
    let mut bytes = Vec::new();
    reader.take(promised as u64 + 1).read_to_end(&mut bytes)?;
    match bytes.len() {
        found if found < promised => Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            format!("it has {found} of the {promised} bytes of data that its header promises"),
        )),
        found if found > promised => {
            Err(io::Error::other(format!("it is longer than its shape {sizes:?} allows")))
        }
        _ => Ok((sizes, bytes)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_its_header_says_or_not_at_all() {
        for seed in 0..5000 {
            let dice = &mut fastrand::Rng::with_seed(seed);
            let sizes = Vec::from_iter((0..dice.u8(1..=4)).map(|_| dice.usize(1..5)));
            let data = Vec::from_iter((0..sizes.iter().product()).map(|_: usize| dice.u8(..)));
            let mut file = vec![0, 0, UNSIGNED_BYTES, sizes.len() as u8];
            file.extend(sizes.iter().flat_map(|&size| (size as u32).to_be_bytes()));
            let header = file.len();
            file.extend(&data);
            assert_eq!(parse(&file[..]).unwrap(), (sizes, data));
            assert!(parse(&file[..dice.usize(..file.len())]).is_err());

            file[dice.usize(..header)] = dice.u8(..);
            if let Ok((sizes, data)) = parse(&file[..]) {
                assert_eq!(sizes.iter().product::<usize>(), data.len());
                assert_eq!(file[4 + 4 * sizes.len()..], data);
            }
        }
    }
}
