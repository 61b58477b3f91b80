//! PNG and JPEG files in a folder for each class, numbered as by torchvision's `ImageFolder`.

use std::fs;
use std::path::{Path, PathBuf};

use image::ImageReader;

use super::{Found, Inputs, Split};
use crate::error::{Context, Error, Result};
use crate::train::model::Shape;

const TRAIN: [&str; 2] = ["train", "training"];
const TEST: [&str; 5] = ["val", "valid", "validation", "test", "testing"];
const READABLE: [&str; 3] = ["png", "jpg", "jpeg"];
const UNREADABLE: [&str; 8] = ["bmp", "gif", "heic", "pgm", "ppm", "tif", "tiff", "webp"];
/// Without a test set, the last of every so many images of a class is held out.
const HELD_OUT: usize = 10;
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
        let opened = ImageReader::open(&path).and_then(ImageReader::with_guessed_format);
        let image = (opened.map_err(Into::into).and_then(ImageReader::decode))
            .or_input(format_args!("cannot read the image {}", path.display()))
            .map_err(|error| error.help("replace it; or remove it, and pass --allow-changes"))?;
        let (height, width) = (image.height() as usize, image.width() as usize);
        Ok((Shape { height, width, channels: 3 }, image.into_rgb8().into_raw()))
    }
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

/// Those of each class's images that `is_wanted`, by their place in the class and its size.
fn split(root: &Path, classes: &[PathBuf], is_wanted: fn(usize, usize) -> bool) -> Result<Split> {
    let (mut paths, mut labels) = (Vec::new(), Vec::new());
    for class in &list(root)?[0] {
        let Ok(label) = classes.binary_search(class) else {
            let why = format!("{} is no class of the training set", root.join(class).display());
            return Err(Error::input(why).help("give both sets the same folders"));
        };
        let mut images = Vec::new();
        collect(root, class, &mut images)?;
        let count = images.len();
        paths.extend((0..).zip(images).filter(|it| is_wanted(it.0, count)).map(|it| it.1));
        labels.resize(paths.len(), label as u32);
    }
    if paths.is_empty() {
        return Err(Error::input(format_args!("{} has too few images in folders", root.display()))
            .help("lay them out as train/CLASS/*.jpg and val/CLASS/*.jpg, or as CLASS/*.jpg"));
    }
    let inputs = Inputs::Files(Files { root: root.into(), paths });
    Ok(Split { inputs, labels, numbers: Vec::new() })
}

pub fn load(path: &Path) -> Result<Found> {
    let [folders, _] = list(path)?;
    let named = |names: &[&str]| {
        let folder = |name| folders.iter().find(|it| is_among(Some(it.as_os_str()), &[name]));
        names.iter().copied().find_map(folder).map(|folder| path.join(folder))
    };
    let (train, test) = match named(&TRAIN) {
        Some(train) => (train, named(&TEST)),
        None => (path.into(), None),
    };
    let [classes, _] = list(&train)?;
    fn is_held_out(at: usize, count: usize) -> bool {
        at > 0 && (at + 1).is_multiple_of(HELD_OUT.min(count))
    }
    let splits = match test {
        Some(test) => [split(&train, &classes, |_, _| true)?, split(&test, &classes, |_, _| true)?],
        None => [
            split(&train, &classes, |at, count| !is_held_out(at, count))?,
            split(&train, &classes, is_held_out)?,
        ],
    };
    Ok(Found { splits, class_names: classes.iter().map(|it| it.display().to_string()).collect() })
}
