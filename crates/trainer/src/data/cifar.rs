//! CIFAR-10 and CIFAR-100, in their binary and their Python version.

use std::path::Path;

use ddpl_shared::error::Result;

use super::mapped::map;
use super::pickle::{self, PickleValue};
use super::{Array, DatasetContents, Split, damaged, locate, read_names};
use crate::model::Shape;

const SHAPE: Shape = Shape { height: 32, width: 32, channels: 3 };
const SIZE: usize = 32 * 32 * 3;

struct CifarVersion {
    /// A `#` stands for the batch's number, if there are five.
    train: &'static str,
    test: &'static str,
    names: &'static str,
    classes: u32,
}

const VERSIONS: [CifarVersion; 4] = [
    CifarVersion {
        train: "data_batch_#.bin",
        test: "test_batch.bin",
        names: "batches.meta.txt",
        classes: 10,
    },
    CifarVersion { train: "data_batch_#", test: "test_batch", names: "batches.meta", classes: 10 },
    CifarVersion {
        train: "train.bin",
        test: "test.bin",
        names: "fine_label_names.txt",
        classes: 100,
    },
    CifarVersion { train: "train", test: "test", names: "meta", classes: 100 },
];

pub fn load(path: &Path) -> Result<DatasetContents> {
    let version_in = |directory: &Path| {
        let has = |name: &str| directory.join(name.replace('#', "1")).is_file();
        VERSIONS.iter().find(|version| has(version.train) || has(version.test))
    };
    let directory = locate(path, "CIFAR batches", |directory| version_in(directory).is_some())?;
    let version = version_in(&directory).unwrap_or(&VERSIONS[0]);
    let split = |pattern: &str| {
        let mut arrays = Vec::new();
        let mut all_labels = Vec::new();
        for number in 1..=if pattern.contains('#') { 5 } else { 1 } {
            let path = directory.join(pattern.replace('#', &number.to_string()));
            let read = if pattern.ends_with(".bin") { read_records } else { read_pickled };
            let (array, labels) = read(&path, version.classes)?;
            if let Some(label) = labels.iter().find(|&&label| label >= version.classes) {
                return Err(damaged(&path, format_args!("it has the label {label}")));
            }
            arrays.push(array);
            all_labels.extend(labels);
        }
        Ok(Split::labelled(arrays, all_labels))
    };
    let names = directory.join(version.names);
    let class_names = if version.names.ends_with(".txt") {
        read_names(&names)
    } else {
        read_pickled_names(&names, version.classes).unwrap_or_default()
    };
    Ok(DatasetContents { splits: [split(version.train)?, split(version.test)?], class_names })
}

/// A record has its label, which in CIFAR-100 follows a coarse one, and then three planes.
fn read_records(path: &Path, classes: u32) -> Result<(Array, Vec<u32>)> {
    let file = map(path)?;
    let start = if classes == 100 { 2 } else { 1 };
    let bytes = (*file).as_ref();
    let record = start + SIZE;
    if bytes.is_empty() || bytes.len() % record > 0 {
        return Err(damaged(path, format_args!("its size is no multiple of {record} bytes")));
    }
    let labels = Vec::from_iter(bytes.chunks(record).map(|record| u32::from(record[start - 1])));
    let count = labels.len();
    let strides = [record, 32, 1, 32 * 32];
    Ok((Array { count, strides, ..Array::of_images(file, start, SHAPE) }, labels))
}

fn read_pickled(path: &Path, classes: u32) -> Result<(Array, Vec<u32>)> {
    let file = map(path)?;
    let bytes = (*file).as_ref();
    let values = pickle::scan(bytes).map_err(|why| damaged(path, why))?;
    let key: &[u8] = if classes == 100 { b"fine_labels" } else { b"labels" };
    let labels = Vec::from_iter(after(&values, key).map_while(|value| match *value {
        PickleValue::Number(label) => Some(label as u32),
        _ => None,
    }));
    let count = labels.len();
    // NumPy writes whether the array is in Fortran's order, and then its bytes.
    let array = values.windows(2).find_map(|pair| match *pair {
        [PickleValue::Flag(is_fortran), PickleValue::Text(at, pixels)]
            if pixels.len() == count * SIZE =>
        {
            Some((is_fortran, at))
        }
        _ => None,
    });
    let Some((is_fortran, start)) = array.filter(|_| count > 0) else {
        return Err(damaged(path, format_args!("it has {count} labels, and not as many images")));
    };
    let (sample, value) = if is_fortran { (1, count) } else { (SIZE, 1) };
    let strides = [sample, 32 * value, value, 32 * 32 * value];
    Ok((Array { count, strides, ..Array::of_images(file, start, SHAPE) }, labels))
}

fn read_pickled_names(path: &Path, classes: u32) -> Option<Vec<String>> {
    let bytes = std::fs::read(path).ok()?;
    let values = pickle::scan(&bytes).ok()?;
    let names = after(&values, b"fine_label_names").chain(after(&values, b"label_names"));
    let names = names.map_while(|value| match *value {
        PickleValue::Text(_, name) => Some(String::from_utf8_lossy(name).into_owned()),
        _ => None,
    });
    Some(names.take(classes as usize).collect())
}

/// The values that follow a key. A list's are followed by the next key, or by nothing.
fn after<'a>(
    values: &'a [PickleValue<'a>],
    key: &'a [u8],
) -> impl Iterator<Item = &'a PickleValue<'a>> {
    let is_key =
        move |value: &PickleValue| matches!(*value, PickleValue::Text(_, text) if text == key);
    values.iter().skip_while(move |value| !is_key(value)).skip(1)
}
