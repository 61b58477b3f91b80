//! Giving each worker cores of its own near its GPU.

use ddpl_shared::ranks::partition_range;

use crate::cluster::Core;

/// `near` has, for each of the workers that may use the same `cpu_count` CPUs, the cores near its
/// GPU. Returns the CPUs of each, or nothing if binding would starve one of them.
pub fn bind(near: &[&[Core]], cpu_count: usize) -> Option<Vec<Vec<usize>>> {
    let bound = near.iter().enumerate().map(|(worker, &cores)| {
        let neighbours =
            |workers: &[&[Core]]| workers.iter().filter(|&&other| other == cores).count();
        let own = cores
            [partition_range(cores.len(), neighbours(&near[..worker]), neighbours(near))]
        .concat();
        // Slurm may have given the job most of its cores on the wrong socket.
        (!own.is_empty() && 2 * own.len() >= cpu_count / near.len()).then_some(own)
    });
    bound.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each has two hardware threads, numbered as Linux does.
    fn cores(range: std::ops::Range<usize>) -> Vec<Core> {
        range.map(|core| vec![core, core + 100]).collect()
    }

    #[test]
    fn workers_split_the_cores_of_their_socket() {
        let (left, right) = (cores(0..3), cores(10..12));
        assert_eq!(
            bind(&[&left, &right, &left], 10).unwrap(),
            [vec![0, 100, 1, 101], vec![10, 110, 11, 111], vec![2, 102]]
        );
    }

    #[test]
    fn nobody_is_bound_if_one_would_starve() {
        assert_eq!(bind(&[&cores(0..8), &[]], 16), None);
        assert_eq!(bind(&[&cores(0..15), &cores(20..21)], 32), None);
        assert_eq!(bind(&[&cores(0..1), &cores(0..1)], 2), None);
    }
}
