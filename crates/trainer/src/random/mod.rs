//! Randomness as a pure function of the seed and of what it is for.
//!
//! Checkpoints hold no generator state, so these functions are part of their format.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy)]
pub enum Purpose {
    Weights = 1,
    Shuffle = 2,
    Dropout = 3,
    Synthetic = 4,
    Augment = 5,
}

/// SplitMix64.
#[derive(Clone, Copy)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64, purpose: Purpose) -> Self {
        Self(seed).fork(purpose as u64)
    }

    /// An independent stream for each label.
    pub fn fork(mut self, label: u64) -> Self {
        Self(Self(self.bits() ^ label).bits())
    }

    /// For the GPU, which goes on from here.
    pub fn state(self) -> u64 {
        self.0
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Uniform in `0..1`.
    pub fn fraction(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Uniform in `-bound..bound`.
    pub fn around_zero(&mut self, bound: f32) -> f32 {
        ((self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0) * bound
    }
}

/// The random bits of one element of a sample. 32-bit arithmetic, so that it vectorises.
#[inline(always)]
pub fn element_bits(key: u64, element: u32) -> u32 {
    let x = element.wrapping_mul(0x9e37_79b9).wrapping_add(key as u32);
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b) ^ (key >> 32) as u32;
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// Dropout zeroes an element whose bits are below a threshold, and scales the others.
#[derive(Clone, Copy)]
pub struct DropoutThreshold {
    pub below: u32,
    pub scale: f32,
}

impl DropoutThreshold {
    pub fn new(p: f64) -> Self {
        Self { below: (p * (1_u64 << 32) as f64) as u32, scale: (1.0 / (1.0 - p)) as f32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn element_bits_are_uniform_and_unrelated_to_their_neighbours() {
        let key = Random::new(0, Purpose::Dropout).bits();
        let low = |element| element_bits(key, element) < 1 << 30;
        let single = (0..160_000).filter(|&element| low(element)).count();
        let pairs = (0..160_000).filter(|&element| low(element) && low(element + 1)).count();
        assert!((39_400..40_600).contains(&single), "{single}");
        assert!((9600..10_400).contains(&pairs), "{pairs}");
    }
}
