//! The IDX files of MNIST and its relatives.

use std::cmp::Ordering;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ddpl_shared::error::{Error, Result};
use flate2::bufread::MultiGzDecoder;

use super::mapped::{Bytes, map};
use super::{Array, DatasetContents, MAX_SPLIT_BYTES, Split, locate, memory};
use crate::model::Shape;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;
const TRAIN: &[&str] = &["train"];
const TEST: &[&str] = &["t10k", "test"];
const IMAGES: (&str, &str) = ("images", "idx3");
const LABELS: (&str, &str) = ("labels", "idx1");

/// Accepts the directory of the files, torchvision's `FashionMNIST/`, or the root above that.
pub fn load(path: &Path) -> Result<DatasetContents> {
    let files_in = |directory: &Path| {
        let has_data =
            |place: &PathBuf| [IMAGES, LABELS].iter().any(|&kind| find(place, TRAIN, kind).is_ok());
        [directory.into(), directory.join("raw")].into_iter().find(has_data)
    };
    let directory =
        locate(path, "train-images-idx3-ubyte", |directory| files_in(directory).is_some())?;
    let directory = files_in(&directory).unwrap_or(directory);
    let splits = [load_split(&directory, TRAIN)?, load_split(&directory, TEST)?];
    Ok(DatasetContents { splits, class_names: Vec::new() })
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

fn load_split(directory: &Path, prefixes: &[&str]) -> Result<Split> {
    let (images_path, labels_path) =
        (find(directory, prefixes, IMAGES)?, find(directory, prefixes, LABELS)?);
    let (image_sizes, pixels, start) = read_file(&images_path)?;
    let (label_sizes, labels, first) = read_file(&labels_path)?;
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
    let labels = (*labels).as_ref()[first..].iter().map(|&label| label.into()).collect();
    Ok(Split::labelled(vec![Array::of_images(pixels, start, shape)], labels))
}

/// The sizes, the bytes, and where the values start in them.
type Contents = (Vec<usize>, Bytes, usize);

fn read_file(path: &Path) -> Result<Contents> {
    let file = map(path)?;
    let bytes = (*file).as_ref();
    let promised = read_header(&mut MultiGzDecoder::new(bytes))
        .map_or(0, |sizes| sizes.iter().product::<usize>());
    let room = memory::room_to_unpack(path, bytes.len() as u64, promised as u64)?;
    parse(file, room).map_err(|cause| {
        let error = match cause.kind() {
            io::ErrorKind::UnexpectedEof => format!("{} is cut off: {cause}", path.display()),
            _ => format!("cannot read {}: {cause}", path.display()),
        };
        Error::input(error).help("download or copy the file again")
    })
}

fn parse(file: Bytes, mut values: Vec<u8>) -> io::Result<Contents> {
    let mut rest = (*file).as_ref();
    // By content, not by name: browsers unpack downloads and keep the `.gz`.
    let (sizes, found, bytes) = if rest.starts_with(&GZIP_MAGIC) {
        let mut reader = MultiGzDecoder::new(rest);
        let sizes = read_header(&mut reader)?;
        reader.take(sizes.iter().product::<usize>() as u64 + 1).read_to_end(&mut values)?;
        (sizes, values.len(), Arc::new(values) as Bytes)
    } else {
        (read_header(&mut rest)?, rest.len(), Arc::clone(&file))
    };
    let promised = sizes.iter().product();
    let start = (*bytes).as_ref().len() - found;
    match found.cmp(&promised) {
        Ordering::Less => Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            format!("it has {found} of the {promised} bytes of data that its header promises"),
        )),
        Ordering::Greater => {
            Err(io::Error::other(format!("it is longer than its shape {sizes:?} allows")))
        }
        Ordering::Equal => Ok((sizes, bytes, start)),
    }
}

fn read_header(reader: &mut impl Read) -> io::Result<Vec<usize>> {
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
    match sizes.iter().try_fold(1_usize, |product, &size| product.checked_mul(size)) {
        Some(1..=MAX_SPLIT_BYTES) => Ok(sizes),
        _ => Err(io::Error::other(format!(
            "its shape {sizes:?} is empty or over the limit of 64 GiB"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(file: &[u8]) -> io::Result<(Vec<usize>, Vec<u8>)> {
        let (sizes, bytes, start) = super::parse(Arc::new(file.to_vec()), Vec::new())?;
        Ok((sizes, (*bytes).as_ref()[start..].into()))
    }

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
