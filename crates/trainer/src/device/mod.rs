//! What a rank computes on, in which precision, and with which engines.

pub mod compute_device;
pub mod tuning;
