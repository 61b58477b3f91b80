//! Dealing things out among ranks, and naming some of them.

use std::ops::Range;

use crate::text::list;

/// Part `index` of `0..len` cut into `parts` runs. The first ones are longer by one, if any are.
pub fn partition_range(len: usize, index: usize, parts: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// As in "ranks 0-2, 5". They must be in order.
pub fn name_ranks(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|rank, next| rank + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, list(runs.collect()))
}
