//! Images in a folder for each class, numbered as by torchvision's `ImageFolder`.

use std::fs;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ddpl_shared::error::{Context, Error, Result};
use image::{DynamicImage, ImageError, ImageReader, ImageResult};
use rayon::prelude::*;

use super::{DatasetContents, Inputs, Split};
use crate::model::Shape;

/// A word in the name of a folder of classes, as in `train` or `seg_test`.
const TRAIN: [&str; 2] = ["train", "training"];
const TEST: [&str; 5] = ["val", "valid", "validation", "test", "testing"];
/// Just those of torchvision, so that both have the same samples.
const READABLE: [&str; 9] = ["bmp", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"];
const EMPTY: &str = "it is empty";
const REMEDY: &str = "replace it; or remove it, and if the training has begun pass --allow-changes";
const MAX_BAD_FILES_SHOWN: usize = 5;
/// Without a test set, about one in so many images is held out.
const HELD_OUT: u32 = 10;
const LAYOUT: &str =
    "lay them out as train/CLASS/*.jpg and val/CLASS/*.jpg, or with some dozens as CLASS/*.jpg";
/// A link can make a folder its own descendant.
const MAX_DEPTH: usize = 16;

pub struct Files {
    root: PathBuf,
    pub paths: Vec<PathBuf>,
    /// Files with another extension are kept only to warn of them.
    pub passed_over: Vec<PathBuf>,
}

impl Files {
    /// Decodes a file by its content, whatever its extension. Grey becomes colour and alpha is
    /// dropped, so that all samples have three channels.
    pub fn decode(&self, sample: usize) -> Result<(Shape, Vec<u8>)> {
        let path = self.root.join(&self.paths[sample]);
        let image = read_image(&path).map_err(|why| unreadable(&path, why).help(REMEDY))?;
        let (height, width) = (image.height() as usize, image.width() as usize);
        Ok((Shape { height, width, channels: 3 }, image.into_rgb8().into_raw()))
    }
}

fn unreadable(path: &Path, why: ImageError) -> Error {
    let error = Error::input(format_args!("cannot read the image {}: {why}", path.display()));
    match &why {
        ImageError::IoError(cause) => error.caused_by(cause),
        _ => error,
    }
}

/// Looks for bad files for up to `time`: first for empty ones, which is quick, then by decoding.
/// Returns how many it has not decoded.
pub fn check(all: &[&Files], time: Duration) -> Result<usize> {
    let start = Instant::now();
    let decoded = AtomicUsize::new(0);
    let paths =
        || all.iter().flat_map(|files| files.paths.iter().map(|path| files.root.join(path)));
    let pass = |time, test: &(dyn Fn(&Path) -> ImageResult<()> + Sync)| -> Vec<_> {
        let due = paths().take_while(|_| start.elapsed() < time).par_bridge();
        due.filter_map(|path| test(&path).err().map(|why| (path.clone(), unreadable(&path, why))))
            .collect()
    };
    let mut bad = pass(time / 2, &|path| match fs::metadata(path)?.len() {
        0 => Err(io::Error::other(EMPTY).into()),
        _ => Ok(()),
    });
    bad.extend(pass(time, &|path| read_image(path).map(|_| _ = decoded.fetch_add(1, Relaxed))));
    bad.sort_by(|(first, _), (second, _)| first.cmp(second));
    bad.dedup_by(|(first, _), (second, _)| first == second);
    let Some((_, error)) = bad.first() else {
        return Ok(all.iter().map(|files| files.paths.len()).sum::<usize>() - decoded.into_inner());
    };
    let others = Vec::from_iter(
        bad[1..].iter().take(MAX_BAD_FILES_SHOWN).map(|(path, _)| path.display().to_string()),
    );
    let error = match bad.len() - 1 {
        0 => error.clone(),
        more => error.clone().note(format_args!("nor {more} more, such as {}", others.join(", "))),
    };
    Err(error.help(REMEDY))
}

fn read_image(path: &Path) -> ImageResult<DynamicImage> {
    let bytes = fs::read(path)?;
    if bytes.is_empty() {
        return Err(io::Error::other(EMPTY).into());
    }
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
    let mut folders: Vec<PathBuf> = Vec::new();
    let mut files: Vec<PathBuf> = Vec::new();
    for entry in entries.or_input(format_args!("cannot list {}", directory.display()))? {
        let name = entry.file_name();
        // Asking for each file's own type would be slow on a cluster's file system.
        let is_folder = (entry.file_type())
            .is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir());
        if !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX" {
            if is_folder {
                folders.push(name.into());
            } else {
                files.push(name.into());
            }
        }
    }
    folders.sort();
    files.sort();
    Ok([folders, files])
}

fn is_among(name: Option<&std::ffi::OsStr>, known: &[&str]) -> bool {
    name.is_some_and(|name| known.iter().any(|other| name.eq_ignore_ascii_case(other)))
}

fn collect(root: &Path, folder: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    let directory = root.join(folder);
    if folder.components().count() > MAX_DEPTH {
        let why = format!("{} is more than {MAX_DEPTH} folders deep", directory.display());
        return Err(Error::input(why).help("look for a link that leads back to its own folder"));
    }
    let [folders, files] = list(&directory)?;
    found.extend(files.iter().map(|file| folder.join(file)));
    for inner in folders {
        collect(root, &folder.join(inner), found)?;
    }
    Ok(())
}

/// `held_out` says whether to take only those images, or all but those.
fn split(root: &Path, classes: &[PathBuf], held_out: Option<bool>) -> Result<Split> {
    let mut paths = Vec::new();
    let mut passed_over = Vec::new();
    let mut labels = Vec::new();
    for class in &list(root)?[0] {
        let Ok(label) = classes.binary_search(class) else {
            let why = format!("{} is no class of the training set", root.join(class).display());
            return Err(Error::input(why).help("give both sets the same folders"));
        };
        let mut files = Vec::new();
        collect(root, class, &mut files)?;
        // By name, so that adding or removing a file moves no other one between the sets.
        let lot = |path: &PathBuf| crc32c::crc32c(path.as_os_str().as_encoded_bytes()) % 1009;
        let is_held_out = |path: &PathBuf| lot(path).is_multiple_of(HELD_OUT);
        for file in files
            .into_iter()
            .filter(|file| held_out.is_none_or(|wanted| wanted == is_held_out(file)))
        {
            if is_among(file.extension(), &READABLE) {
                paths.push(file);
            } else {
                passed_over.push(file);
            }
        }
        labels.resize(paths.len(), label as u32);
    }
    if paths.is_empty() {
        let error = Error::input(format_args!("{} has too few images in folders", root.display()));
        return Err(error.note(format_args!("ddpl reads .{}", READABLE.join(", ."))).help(LAYOUT));
    }
    let inputs = Inputs::Files(Files { root: root.into(), paths, passed_over });
    Ok(Split { inputs, labels, numbers: Vec::new() })
}

pub fn load(path: &Path) -> Result<DatasetContents> {
    let [folders, _] = list(path)?;
    let named = |words: &[&str]| {
        let has = |folder: &Path, word: &str| {
            let name = folder.to_string_lossy();
            name.split(|c: char| !c.is_alphabetic()).any(|part| part.eq_ignore_ascii_case(word))
        };
        let with_word =
            words.iter().flat_map(|word| folders.iter().filter(|folder| has(folder, word)));
        // There are also trains, and test images with no classes.
        with_word
            .map(|folder| path.join(folder))
            .find(|folder| list(folder).is_ok_and(|[inner, _]| !inner.is_empty()))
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
        class_names: classes.iter().map(|class| class.display().to_string()).collect(),
    })
}
