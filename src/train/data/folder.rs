//! PNG and JPEG files in a folder for each class, numbered as by torchvision's `ImageFolder`.

use std::fs;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};

use image::{DynamicImage, ImageReader, ImageResult};

use super::{DatasetContents, Inputs, Split};
use crate::error::{Context, Error, Result};
use crate::train::model::Shape;

/// A word in the name of a folder of classes, as in `train` or `seg_test`.
const TRAIN: [&str; 2] = ["train", "training"];
const TEST: [&str; 5] = ["val", "valid", "validation", "test", "testing"];
const READABLE: [&str; 3] = ["png", "jpg", "jpeg"];
const UNREADABLE: [&str; 8] = ["bmp", "gif", "heic", "pgm", "ppm", "tif", "tiff", "webp"];
/// Without a test set, about one in so many images is held out.
const HELD_OUT: u32 = 10;
const LAYOUT: &str =
    "lay them out as train/CLASS/*.jpg and val/CLASS/*.jpg, or with some dozens as CLASS/*.jpg";
/// A link can make a folder its own descendant.
const MAX_DEPTH: usize = 16;

pub struct Files {
    root: PathBuf,
    pub paths: Vec<PathBuf>,
}

impl Files {
    /// By its content, whatever its extension. Grey becomes colour, and alpha is dropped.
    pub fn decode(&self, sample: usize) -> Result<(Shape, Vec<u8>)> {
        let path = self.root.join(&self.paths[sample]);
        let image = read_image(&path)
            .or_input(format_args!("cannot read the image {}", path.display()))
            .map_err(|error| error.help("replace it; or remove it, and pass --allow-changes"))?;
        let (height, width) = (image.height() as usize, image.width() as usize);
        Ok((Shape { height, width, channels: 3 }, image.into_rgb8().into_raw()))
    }
}

fn read_image(path: &Path) -> ImageResult<DynamicImage> {
    let bytes = fs::read(path)?;
    if is_cut_jpeg(&bytes) {
        return Err(io::Error::other("it is cut off").into());
    }
    ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.decode()
}

/// The decoder would paint the rest grey. The first segments may hold a thumbnail, with its own end.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(b"\xff\xd8") else { return false };
    while let [0xff, 0xe0..=0xef, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|marker| marker == b"\xff\xd9")
}

/// The sorted names of a directory's folders, and of its files. Hidden ones are left out.
fn list(directory: &Path) -> Result<[Vec<PathBuf>; 2]> {
    let entries = fs::read_dir(directory).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut found = [Vec::new(), Vec::new()];
    for entry in entries.or_input(format_args!("cannot list {}", directory.display()))? {
        let name = entry.file_name();
        // Asking for each file's own type would be slow on a cluster's file system.
        let is_folder = (entry.file_type())
            .is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir());
        if !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX" {
            found[usize::from(!is_folder)].push(name.into());
        }
    }
    found.iter_mut().for_each(|names| names.sort());
    Ok(found)
}

fn is_among(name: Option<&std::ffi::OsStr>, known: &[&str]) -> bool {
    name.is_some_and(|name| known.iter().any(|it| name.eq_ignore_ascii_case(it)))
}

fn collect(root: &Path, folder: &Path, images: &mut Vec<PathBuf>) -> Result<()> {
    let directory = root.join(folder);
    if folder.components().count() > MAX_DEPTH {
        let why = format!("{} is more than {MAX_DEPTH} folders deep", directory.display());
        return Err(Error::input(why).help("look for a link that leads back to its own folder"));
    }
    let [folders, files] = list(&directory)?;
    if let Some(other) = files.iter().find(|file| is_among(file.extension(), &UNREADABLE)) {
        let why = format!("{} is neither PNG nor JPEG", directory.join(other).display());
        return Err(Error::input(why).help("convert such files, or move them away"));
    }
    let readable = files.iter().filter(|file| is_among(file.extension(), &READABLE));
    images.extend(readable.map(|file| folder.join(file)));
    folders.iter().try_for_each(|inner| collect(root, &folder.join(inner), images))
}

/// `held_out` says whether to take only those images, or all but those.
fn split(root: &Path, classes: &[PathBuf], held_out: Option<bool>) -> Result<Split> {
    let (mut paths, mut labels) = (Vec::new(), Vec::new());
    for class in &list(root)?[0] {
        let Ok(label) = classes.binary_search(class) else {
            let why = format!("{} is no class of the training set", root.join(class).display());
            return Err(Error::input(why).help("give both sets the same folders"));
        };
        let mut images = Vec::new();
        collect(root, class, &mut images)?;
        // By name, so that adding or removing a file moves no other one between the sets.
        let lot = |path: &PathBuf| crc32c::crc32c(path.as_os_str().as_encoded_bytes()) % 1009;
        let is_held_out = |path: &PathBuf| lot(path).is_multiple_of(HELD_OUT);
        paths.extend(
            images.into_iter().filter(|it| held_out.is_none_or(|wanted| wanted == is_held_out(it))),
        );
        labels.resize(paths.len(), label as u32);
    }
    if paths.is_empty() {
        return Err(Error::input(format_args!("{} has too few images in folders", root.display()))
            .help(LAYOUT));
    }
    let inputs = Inputs::Files(Files { root: root.into(), paths });
    Ok(Split { inputs, labels, numbers: Vec::new() })
}

pub fn load(path: &Path) -> Result<DatasetContents> {
    let [folders, _] = list(path)?;
    let named = |words: &[&str]| {
        let has = |folder: &Path, word: &str| {
            let name = folder.to_string_lossy();
            name.split(|c: char| !c.is_alphabetic()).any(|it| it.eq_ignore_ascii_case(word))
        };
        let with_word = words.iter().flat_map(|word| folders.iter().filter(|it| has(it, word)));
        // There are also trains, and test images with no classes.
        with_word
            .map(|it| path.join(it))
            .find(|it| list(it).is_ok_and(|[inner, _]| !inner.is_empty()))
    };
    let (train, test) = match named(&TRAIN) {
        Some(train) => (train, named(&TEST)),
        None => (path.into(), None),
    };
    let [classes, _] = list(&train)?;
    if classes.len() < 2 {
        return Err(Error::input(format_args!("{} has fewer than two classes", train.display()))
            .help(LAYOUT));
    }
    let splits = match test {
        Some(test) => [split(&train, &classes, None)?, split(&test, &classes, None)?],
        None => [split(&train, &classes, Some(false))?, split(&train, &classes, Some(true))?],
    };
    Ok(DatasetContents {
        splits,
        class_names: classes.iter().map(|it| it.display().to_string()).collect(),
    })
}
