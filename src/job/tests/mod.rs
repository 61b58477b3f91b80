//! The real state machines of a leader and its agents, in a simulated world.

mod chaos;
mod faults;
mod network;
mod stops;
mod workers;
mod world;
