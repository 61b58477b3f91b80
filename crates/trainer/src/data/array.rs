//! Samples that lie in a file at regular distances, in any order of axes and any type of number.

use std::fmt;
use std::sync::Arc;

use half::f16;

use super::mapped::Bytes;
use crate::model::Shape;

/// What a backend is given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    Byte,
    Float,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NumberKind {
    Unsigned,
    Signed,
    Float,
}

/// What is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number {
    pub kind: NumberKind,
    /// 1, 2, 4 or 8, and not 1 for a float.
    pub bytes: usize,
    pub is_big_endian: bool,
}

pub struct Array {
    pub file: Bytes,
    pub start: usize,
    pub number: Number,
    pub count: usize,
    pub shape: Shape,
    /// In numbers: from sample to sample, row to row, column to column, and channel to channel.
    pub strides: [usize; 4],
}

impl Element {
    pub fn bytes(self) -> usize {
        if self == Self::Byte { 1 } else { 4 }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Byte { "bytes" } else { "numbers" })
    }
}

impl Number {
    pub const BYTE: Self = Self { kind: NumberKind::Unsigned, bytes: 1, is_big_endian: false };
    pub const F32: Self = Self { kind: NumberKind::Float, bytes: 4, is_big_endian: false };

    pub fn read(self, bytes: &[u8]) -> f64 {
        let bytes = &bytes[..self.bytes];
        let append = |bits, &byte| bits << 8 | u64::from(byte);
        let bits = if self.is_big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rfold(0, append)
        };
        let unused = 64 - 8 * self.bytes;
        match (self.kind, self.bytes) {
            (NumberKind::Unsigned, _) => bits as f64,
            (NumberKind::Signed, _) => ((bits << unused) as i64 >> unused) as f64,
            (NumberKind::Float, 2) => f16::from_bits(bits as u16).into(),
            (NumberKind::Float, 4) => f32::from_bits(bits as u32).into(),
            (NumberKind::Float, _) => f64::from_bits(bits),
        }
    }
}

fn channels_last(shape: Shape) -> [usize; 4] {
    [shape.size(), shape.width * shape.channels, shape.channels, 1]
}

impl Array {
    /// Images with channels last, from `start` to the end of `file`.
    pub fn of_images(file: Bytes, start: usize, shape: Shape) -> Self {
        let count = ((*file).as_ref().len() - start) / shape.size();
        Self { file, start, number: Number::BYTE, count, shape, strides: channels_last(shape) }
    }

    pub fn of_pixels(pixels: Vec<u8>, shape: Shape) -> Self {
        Self::of_images(Arc::new(pixels), 0, shape)
    }

    pub fn element(&self) -> Element {
        if self.number == Number::BYTE { Element::Byte } else { Element::Float }
    }

    fn extents(&self) -> [usize; 4] {
        [self.count, self.shape.height, self.shape.width, self.shape.channels]
    }

    /// Gives the bytes from the first number to the last, with whatever lies between samples.
    pub fn span(&self) -> &[u8] {
        let reaches = self.extents().into_iter().zip(self.strides);
        let last: usize = reaches.map(|(extent, stride)| (extent - 1) * stride).sum();
        &(*self.file).as_ref()[self.start..][..(last + 1) * self.number.bytes]
    }

    /// The span, if it is the samples just as [`Self::read`] gives them.
    pub fn packed(&self) -> Option<&[u8]> {
        let wanted = channels_last(self.shape);
        let is_in_order =
            (0..4).all(|at| self.extents()[at] == 1 || self.strides[at] == wanted[at]);
        (is_in_order && [Number::BYTE, Number::F32].contains(&self.number)).then(|| self.span())
    }

    /// Calls `task` with each number of a sample, row by row with channels last.
    pub fn walk(&self, sample: usize, mut task: impl FnMut(&[u8])) {
        let [samples, rows, columns, channels] =
            self.strides.map(|stride| stride * self.number.bytes);
        let first = &self.span()[sample * samples..];
        for row in 0..self.shape.height {
            for column in 0..self.shape.width {
                let pixel = &first[row * rows + column * columns..];
                for channel in 0..self.shape.channels {
                    task(&pixel[channel * channels..]);
                }
            }
        }
    }

    /// Reads one sample as [`Self::element`]s, with channels last.
    pub fn read(&self, sample: usize) -> Vec<u8> {
        let size = self.shape.size() * self.element().bytes();
        let mut bytes = Vec::with_capacity(size);
        match (self.packed(), self.element()) {
            (Some(all), _) => bytes.extend_from_slice(&all[sample * size..][..size]),
            (_, Element::Byte) => self.walk(sample, |number| bytes.push(number[0])),
            (_, Element::Float) => self.walk(sample, |number| {
                bytes.extend((self.number.read(number) as f32).to_le_bytes())
            }),
        }
        bytes
    }
}
