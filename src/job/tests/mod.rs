//! The real state machines of a leader and its agents, in a simulated world.

mod actions;
mod chaos;
mod faults;
mod network;
mod scenario;
mod stops;
mod workers;
mod world;
