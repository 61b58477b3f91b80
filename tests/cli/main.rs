//! The real binary with real processes and signals, on this machine alone.

mod agents;
mod channel;
mod chaos;
mod checkpoints;
mod cluster_time;
mod config;
mod daily;
mod data;
mod faults;
mod fetch;
mod layers;
mod on_resume;
mod plan;
mod purges;
mod requeues;
mod run;
mod runs;
mod step;
mod strangers;
mod submissions;
mod support;
mod terminal;
mod torchrun;
mod trace;
mod train;
mod user_commands;
