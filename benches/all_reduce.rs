//! A worker for `compare.py` that times the trainer's all-reduce, as a step calls it.
//!
//! Usage: ddpl run --nproc-per-node 2 all_reduce BYTES REPEATS

use std::time::Instant;

use ddpl_shared::channel::Client;
use ddpl_trainer::{WorkerEnv, collective};

fn main() {
    let argument = |index| std::env::args().nth(index).unwrap().parse::<usize>().unwrap();
    let bytes = argument(1);
    let repeats = argument(2);
    let place = WorkerEnv::from_env().unwrap();
    let mut channel = Client::connect(&place.socket).unwrap();
    let mut collective = collective::among_cpus(&place, &mut channel, 1).unwrap();

    let mut values = vec![0.0; bytes / size_of::<f32>()];
    let mut seconds = Vec::new();
    for _ in 0..repeats {
        values.fill(1.0);
        collective.sum(&mut [0.0; 2]).unwrap();
        let start = Instant::now();
        collective.start(values).unwrap();
        values = collective.finish().unwrap();
        seconds.push(start.elapsed().as_secs_f64());
    }
    assert!(values.iter().all(|&sum| sum == place.ranks as f32));
    seconds.sort_by(f64::total_cmp);
    if place.rank == 0 {
        println!("result {}", seconds[repeats / 2]);
    }
}
