//! Whether a copy's trained tensors are finite. The agent looks as it writes, so no worker waits for it.

use std::collections::HashMap;

use serde_json::Value;

use crate::checkpoints::tensor_file::Tensor;

/// For each trained tensor, whether it has had infinities from the start, as a mask does.
pub struct FiniteCheck(HashMap<String, bool>);

/// Without its sign, a float's bits order it: finite values, then infinity, then NaN.
macro_rules! largest_magnitude {
    ($bits:ty, $bytes:expr) => {{
        let values = $bytes.as_chunks().0.iter().map(|&value| <$bits>::from_le_bytes(value));
        values.fold(0, |largest, value| largest.max(value & <$bits>::MAX)) as u64
    }};
}

impl FiniteCheck {
    pub fn of(metadata: &Value) -> Self {
        let trained = metadata["trained"].as_str().unwrap_or_default();
        Self(serde_json::from_str(trained).unwrap_or_default())
    }

    /// `bytes` are some of the tensor's values.
    pub fn passes(&self, tensor: &Tensor, bytes: &[u8]) -> bool {
        let Some(&may_be_infinite) = self.0.get(&tensor.name) else { return true };
        let (largest, infinity) = match tensor.dtype.as_str() {
            "F64" => (largest_magnitude!(i64, bytes), f64::INFINITY.to_bits()),
            "F32" | "C64" => (largest_magnitude!(i32, bytes), f32::INFINITY.to_bits().into()),
            "BF16" => (largest_magnitude!(i16, bytes), 0x7f80),
            "F16" => (largest_magnitude!(i16, bytes), 0x7c00),
            "F8_E5M2" => (largest_magnitude!(i8, bytes), 0x7c),
            // It has no infinity, and one NaN.
            "F8_E4M3" => return largest_magnitude!(i8, bytes) < 0x7f,
            _ => return true,
        };
        largest < infinity || (largest == infinity && may_be_infinite)
    }
}
