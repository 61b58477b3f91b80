//! STL-10's binary files: planes that run down the columns, and labels that start at 1.

use std::path::Path;

use ddpl_shared::error::Result;

use super::mapped::map;
use super::{Array, DatasetContents, Split, damaged, locate, read_names};
use crate::model::Shape;

const SHAPE: Shape = Shape { height: 96, width: 96, channels: 3 };

pub fn load(path: &Path) -> Result<DatasetContents> {
    let directory =
        locate(path, "train_X.bin", |directory| directory.join("train_X.bin").is_file())?;
    let split = |name: &str| {
        let [images_path, labels_path] =
            ["X", "y"].map(|part| directory.join(format!("{name}_{part}.bin")));
        let (images, labels) = (map(&images_path)?, map(&labels_path)?);
        let size = (*images).as_ref().len();
        let labels = (*labels).as_ref();
        if labels.is_empty() || !labels.iter().all(|label| (1..=10).contains(label)) {
            return Err(damaged(&labels_path, "it does not hold labels from 1 to 10"));
        }
        let needed = labels.len() * SHAPE.size();
        if size != needed {
            let why = format!("it has {size} bytes, and the labels beside it need {needed}");
            return Err(damaged(&images_path, why));
        }
        let strides = [SHAPE.size(), 1, SHAPE.height, SHAPE.pixels()];
        let array = Array { strides, ..Array::of_images(images, 0, SHAPE) };
        Ok(Split::labelled(vec![array], labels.iter().map(|&label| u32::from(label) - 1).collect()))
    };
    let class_names = read_names(&directory.join("class_names.txt"));
    Ok(DatasetContents { splits: [split("train")?, split("test")?], class_names })
}
