//! The number formats of activations. Weights and the optimiser's state are always f32.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    /// Stored as f32. Products round their factors to 11 bits, which lets tensor cores take them.
    Tf32,
    Bf16,
    F16,
}

impl Precision {
    pub const ALL: [Self; 4] = [Self::F32, Self::Tf32, Self::Bf16, Self::F16];

    pub fn is_16_bit(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16)
    }

    pub fn bytes(self) -> usize {
        if self.is_16_bit() { 2 } else { 4 }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        })
    }
}
