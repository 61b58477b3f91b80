//! The real binary with real processes and signals, on this machine alone.

mod agents;
mod channel;
mod config;
mod data;
mod plan;
mod run;
mod support;
mod terminal;
mod torchrun;
mod train;
