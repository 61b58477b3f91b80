//! The real state machines of a leader and its agents, in a simulated world.

mod actions;
mod bad_nodes;
mod chaos;
mod faults;
mod gaps;
mod kept;
mod memory;
mod network;
mod scenario;
mod slurm;
mod stops;
mod verdicts;
mod workers;
mod world;
