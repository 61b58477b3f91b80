//! What the two ways to cut an image into tiles have in common.

use std::ops::Range;

use crate::backend::cpu::isa::Isa;
use crate::model::{Shape, Window};

/// Channels are taken in groups of so many, whatever the width of a vector.
pub const GROUP: usize = 16;
pub type Line = [f32; GROUP];
pub type Square = [Line; GROUP];

#[derive(Clone, Copy)]
pub struct Geometry {
    pub isa: Isa,
    pub input: Shape,
    /// This is the shape before any pooling.
    pub output: Shape,
    pub window: Window,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Input,
    Output,
}

impl Geometry {
    pub fn new(isa: Isa, input: Shape, window: Window, channels: usize) -> Self {
        Self { isa, input, output: window.slide(input, channels), window }
    }

    pub fn filter_size(&self) -> usize {
        self.window.kernel * self.window.kernel * self.input.channels
    }

    pub fn weights(&self) -> usize {
        self.filter_size() * self.output.channels
    }

    /// That side's shape, and the window through which one output sees it.
    pub fn side(&self, side: Side) -> (Shape, Window) {
        match side {
            Side::Input => (self.input, self.window),
            Side::Output => (self.output, Window::PIXEL),
        }
    }
}

/// The same rows of tiles, from each of some images. A buffer holds it as `[group][point][tile]` lines.
pub struct Block {
    pub images: usize,
    pub rows: Range<usize>,
    /// A row has this many tiles.
    pub across: usize,
    /// Lines from one point to the next, and from one group to the next.
    pub point_stride: usize,
    pub group_stride: usize,
}

impl Block {
    pub fn tiles(&self) -> usize {
        self.images * self.rows.len() * self.across
    }
}

pub trait Tiling: Send + Sync {
    /// Outputs along a side of a tile.
    fn tile_side(&self) -> usize;
    fn points(&self) -> usize;
    /// A filter is cut into so many equal parts, each as long as the input's values at a point.
    fn taps(&self) -> usize;
    /// Fills one group's lines from the block's images: the input, or the output's gradient.
    fn spread(&self, side: Side, images: &[f32], block: &Block, group: usize, lines: &mut [Line]);
    /// From all groups' lines, which start at this image's. Sets the output, or adds to the input's
    /// gradient.
    fn collect(&self, side: Side, lines: &[Line], block: &Block, image: &mut [f32]);
    /// From a square for each tap, to one at each point. The points are `stride` lines apart.
    fn spread_filters(&self, taps: &[Square], lines: &mut [Line], stride: usize);
    /// Does the transpose of `spread_filters`, for the filters' gradients.
    fn collect_filters(&self, lines: &[Line], stride: usize, taps: &mut [Square]);
}
