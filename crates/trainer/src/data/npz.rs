//! NumPy's `.npz`: four arrays, of features or images and of classes or numbers.

use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use ddpl_shared::error::{Error, Result};
use zip::{CompressionMethod, ZipArchive};

use super::array::{Number, NumberKind};
use super::mapped::{Bytes, map};
use super::{Array, DatasetContents, Inputs, MAX_SPLIT_BYTES, Split, damaged, memory};
use crate::config::{ImageLayout, Loss};
use crate::model::Shape;

/// Keras and MedMNIST use such names. Capitals make no difference.
const USUAL_NAMES: [[&str; 4]; 4] = [
    ["x_train", "y_train", "x_test", "y_test"],
    ["x_train", "y_train", "x_val", "y_val"],
    ["train_x", "train_y", "test_x", "test_y"],
    ["train_images", "train_labels", "test_images", "test_labels"],
];
/// Whole numbers past this, and past the number of rows, are surely no classes.
const MANY_CLASSES: usize = 1 << 15;
/// An axis this short is taken for the channels, if the other one is longer.
const FEW_CHANNELS: usize = 4;

#[derive(Debug, PartialEq)]
struct Header {
    number: Number,
    sizes: Vec<usize>,
    is_fortran: bool,
    /// The header takes this many bytes, and the values follow it.
    length: usize,
}

pub fn load(
    path: &Path,
    names: Option<&[String; 4]>,
    layout: Option<ImageLayout>,
    loss: Loss,
) -> Result<DatasetContents> {
    let file = map(path)?;
    let mut archive = ZipArchive::new(Cursor::new((*file).as_ref())).map_err(|why| {
        Error::input(format_args!("{} is not a whole npz file: {why}", path.display()))
            .help("write it with numpy.savez(path, x_train=…, y_train=…, x_test=…, y_test=…)")
    })?;
    let present = archive.file_names().flatten().map(|name| name.trim_end_matches(".npy").into());
    let present: Vec<String> = present.collect();
    let find = |wanted: [&str; 4]| -> Option<Vec<_>> {
        let exact = |name: &str| present.iter().find(|found| *found == name);
        let alike = |name: &str| present.iter().find(|found| found.eq_ignore_ascii_case(name));
        wanted.into_iter().map(|name| exact(name).or(alike(name))).collect()
    };
    let chosen = match names {
        Some(names) => find(names.each_ref().map(String::as_str)),
        None => USUAL_NAMES.into_iter().find_map(find),
    };
    let Some(names) = chosen else {
        return Err(Error::input(format_args!("{} lacks some of its four arrays", path.display()))
            .note(format_args!("it has: {:.500}", present.join(", ")))
            .help("call them x_train, y_train, x_test and y_test, or name them in `data.arrays`"));
    };
    let mut split = |[inputs, targets]: [&str; 2]| {
        let blame = |name: &str, why: String| {
            Error::input(format_args!("in {}, `{name}` {why}", path.display()))
        };
        let mut read = |name, layout| {
            let (bytes, start, length) = unpack(path, &file, &mut archive, name)?;
            let header = read_header(&(*bytes).as_ref()[start..][..length]);
            header
                .and_then(|header| header.array(bytes, start, layout))
                .map_err(|why| blame(name, why))
        };
        let (x, y) = (read(inputs, layout)?, read(targets, Some(ImageLayout::Nhwc))?);
        if x.count != y.count {
            return Err(blame(
                targets,
                format!("has {} rows, and `{inputs}` {}", y.count, x.count),
            ));
        }
        let (labels, numbers) = read_targets(&y, loss).map_err(|why| blame(targets, why))?;
        Ok(Split { inputs: Inputs::Arrays(vec![x]), labels, numbers })
    };
    let splits = [split([names[0], names[1]])?, split([names[2], names[3]])?];
    let [train, test] = splits.each_ref().map(|split| split.numbers.len() / split.samples());
    if train != test {
        let why = format!("in {}, samples have {train} and {test} targets", path.display());
        return Err(Error::input(why).help("give the training and test sets as many"));
    }
    Ok(DatasetContents { splits, class_names: Vec::new() })
}

/// Bytes, and the start and length of the entry in them.
fn unpack(
    path: &Path,
    file: &Bytes,
    archive: &mut ZipArchive<Cursor<&[u8]>>,
    name: &str,
) -> Result<(Bytes, usize, usize)> {
    let blame = |why: io::Error| damaged(path, format_args!("in `{name}`, {why}"));
    let mut entry = archive.by_name(&format!("{name}.npy")).map_err(|why| blame(why.into()))?;
    if entry.size() > MAX_SPLIT_BYTES as u64 {
        return Err(Error::input(format_args!(
            "in {}, `{name}` is over the limit of 64 GiB",
            path.display()
        )));
    }
    // Reading to the end checks the entry's CRC.
    match entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored) {
        Some(start) => {
            let length = io::copy(&mut entry, &mut io::sink()).map_err(blame)?;
            Ok((Arc::clone(file), start as usize, length as usize))
        }
        None => {
            let mut bytes = memory::room_to_unpack(path, entry.compressed_size(), entry.size())?;
            let most = entry.size() + 1;
            let length = entry.take(most).read_to_end(&mut bytes).map_err(blame)?;
            Ok((Arc::new(bytes), 0, length))
        }
    }
}

/// The header is a Python dictionary, which NumPy always writes in the same way. The npyz crate
/// refuses the `3L` of Python 2, and overflows on a damaged shape.
fn read_header(npy: &[u8]) -> Result<Header, String> {
    let parts = || {
        let (start, size) = match *npy.strip_prefix(b"\x93NUMPY")? {
            [1, _, a, b, ..] => (10, u32::from_le_bytes([a, b, 0, 0])),
            [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d])),
            _ => return None,
        };
        let length = start + size as usize;
        let text = str::from_utf8(npy.get(start..length)?).ok()?;
        let after = |key| Some(text.split_once(key)?.1.trim_start());
        let sizes = after("'shape':")?.strip_prefix('(')?.split_once(')')?.0.split(',');
        let sizes =
            sizes.map(|size| size.trim().trim_end_matches('L')).filter(|size| !size.is_empty());
        let sizes: Vec<usize> = sizes.map(|size| size.parse().ok()).collect::<Option<_>>()?;
        let dtype = after("'descr':")?.split(',').next()?.trim_matches('\'');
        Some((dtype, sizes, after("'fortran_order':")?.starts_with("True"), length))
    };
    let (dtype, sizes, is_fortran, length) = parts().ok_or("is not a NumPy array")?;
    let (kind, bytes) = match dtype.as_bytes() {
        [_, b'u', bytes @ (b'1' | b'2' | b'4' | b'8')] => (NumberKind::Unsigned, bytes),
        [_, b'i' | b'b', bytes @ (b'1' | b'2' | b'4' | b'8')] => (NumberKind::Signed, bytes),
        [_, b'f', bytes @ (b'2' | b'4' | b'8')] => (NumberKind::Float, bytes),
        _ => return Err(format!("has the dtype {dtype:.50}, and not one of plain numbers")),
    };
    let bytes = usize::from(bytes - b'0');
    let number = Number { kind, bytes, is_big_endian: dtype.starts_with('>') && bytes > 1 };
    match sizes.iter().try_fold(bytes, |product, &size| product.checked_mul(size)) {
        Some(0) => Err("is empty".into()),
        Some(promised) if promised == npy.len() - length => {
            Ok(Header { number, sizes, is_fortran, length })
        }
        _ => {
            Err(format!("has {} bytes, which its shape {sizes:?} does not fit", npy.len() - length))
        }
    }
}

impl Header {
    fn array(
        self,
        file: Bytes,
        start: usize,
        layout: Option<ImageLayout>,
    ) -> Result<Array, String> {
        let Self { number, sizes, is_fortran, length } = self;
        // Which of the stored axes are the samples, rows, columns and channels.
        let axes = match (&sizes[..], layout) {
            ([_], _) => [Some(0), None, None, None],
            ([_, _], _) => [Some(0), None, None, Some(1)],
            ([_, _, _], _) => [Some(0), Some(1), Some(2), None],
            ([_, _, _, _], Some(ImageLayout::Nhwc)) => [0, 1, 2, 3].map(Some),
            ([_, _, _, _], Some(ImageLayout::Nchw)) => [0, 2, 3, 1].map(Some),
            (&[_, first, _, last], _) if last <= FEW_CHANNELS && first > FEW_CHANNELS => {
                [0, 1, 2, 3].map(Some)
            }
            (&[_, first, _, last], _) if first <= FEW_CHANNELS && last > FEW_CHANNELS => {
                [0, 2, 3, 1].map(Some)
            }
            ([_, _, _, _], _) => {
                return Err(format!(
                    "has the shape {sizes:?}, so its channels may be first or last\n  \
                     help: set `data.layout` to \"nchw\" or \"nhwc\""
                ));
            }
            _ => return Err(format!("has the shape {sizes:?}, and not one to four axes")),
        };
        let stride = |axis: usize| {
            let faster = if is_fortran { &sizes[..axis] } else { &sizes[axis + 1..] };
            faster.iter().product()
        };
        let [count, height, width, channels] = axes.map(|axis| axis.map_or(1, |axis| sizes[axis]));
        if u32::try_from(count).is_err() {
            return Err(format!("has more than the limit of {} rows", u32::MAX));
        }
        let shape = Shape { height, width, channels };
        let strides = axes.map(|axis| axis.map_or(0, stride));
        let array = Array { file, start: start + length, number, count, shape, strides };
        let mut values = array.span().chunks_exact(number.bytes);
        if number.kind == NumberKind::Float
            && values.any(|bytes| !(number.read(bytes) as f32).is_finite())
        {
            return Err("has values that are not finite\n  help: see numpy.nan_to_num".into());
        }
        Ok(array)
    }
}

fn read_targets(array: &Array, loss: Loss) -> Result<(Vec<u32>, Vec<f32>), String> {
    let mut values = Vec::new();
    for row in 0..array.count {
        array.walk(row, |bytes| values.push(array.number.read(bytes)));
    }
    let help = "help: for regression, set `train.loss` to \"mse\"";
    let is_class = |value: &f64| {
        value.fract() == 0.0 && (0.0..MANY_CLASSES.max(array.count) as f64).contains(value)
    };
    match values.iter().find(|value| !is_class(value)) {
        _ if loss == Loss::Mse => {
            Ok((Vec::new(), values.iter().map(|&value| value as f32).collect()))
        }
        _ if array.shape.size() > 1 => Err(format!(
            "has {} values for each sample, and not one class\n  {help}; for one-hot rows, store their argmax",
            array.shape.size()
        )),
        Some(value) => Err(format!("has {value}, which is no class counted from 0\n  {help}")),
        None => Ok((values.iter().map(|&label| label as u32).collect(), Vec::new())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn python_2s_long_sizes_are_read_and_an_overflowing_shape_is_refused() {
        let sizes = |shape: &str| {
            let text = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}, }}");
            let npy = [b"\x93NUMPY\x01\0", &[text.len() as u8, 0][..], text.as_bytes(), &[0; 6]];
            read_header(&npy.concat()).map(|header| header.sizes)
        };
        assert_eq!(sizes("(3L, 2L)"), Ok(vec![3, 2]));
        assert!(sizes("(4294967296, 4294967296)").unwrap_err().contains("does not fit"));
    }

    #[test]
    fn any_array_that_is_accepted_can_be_read_whole() {
        let mut accepted = 0;
        for seed in 0..20_000 {
            let dice = &mut fastrand::Rng::with_seed(seed);
            let sizes = Vec::from_iter((0..dice.u8(..6)).map(|_| dice.usize(..7)));
            let (dtype, bytes) =
                dice.choice([("|u1", 1), (">i2", 2), ("<f4", 4), ("|O", 8)]).unwrap();
            let order = ["False", "True"][dice.usize(..2)];
            let shape = format!("{sizes:?}");
            let shape = shape.trim_matches(['[', ']']);
            let text =
                format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': ({shape},), }}");
            let mut npy =
                [b"\x93NUMPY\x01\0", &[text.len() as u8, 0][..], text.as_bytes()].concat();
            if dice.bool() {
                let at = dice.usize(..npy.len());
                npy[at] = dice.choice(b"0123456789(,'\xff").copied().unwrap();
            }
            npy.resize(npy.len() + bytes * sizes.iter().product::<usize>(), 1);
            let length = npy.len();
            let read = read_header(&npy).and_then(|header| header.array(Arc::new(npy), 0, None));
            if let Ok(array) = read {
                let values: usize = (0..array.count).map(|row| array.read(row).len()).sum();
                assert_eq!(
                    array.start + values / array.element().bytes() * array.number.bytes,
                    length
                );
                accepted += 1;
            }
        }
        assert!(accepted > 2000, "{accepted}");
    }
}
