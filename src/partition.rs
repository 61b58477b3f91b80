//! Dealing things out evenly.

use std::ops::Range;

/// Part `index` of `0..len` cut into `parts` runs. The first ones are longer by one, if any are.
pub fn partition_range(len: usize, index: usize, parts: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
