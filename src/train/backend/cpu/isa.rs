//! The instruction set, chosen at run time.

use pulp::{Arch, Simd, WithSimd};

#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// AVX-512, AVX2 or NEON.
    Native(Arch),
    /// Groups of four floats in plain Rust, for the compiler to vectorise as it can.
    Portable,
    /// The tile shapes of AVX-512, on any processor.
    #[cfg(test)]
    Wide,
}

impl Isa {
    /// The widest there is, unless a benchmark holds it to AVX2.
    pub fn detect() -> Self {
        match Arch::new() {
            Arch::Scalar => Self::Portable,
            #[cfg(target_arch = "x86_64")]
            Arch::V4(simd) if std::env::var_os("DDPL_AVX2").is_some() => {
                Self::Native(Arch::V3(*simd))
            }
            arch => Self::Native(arch),
        }
    }

    /// Runs `kernel` compiled for this instruction set. Only inlined code is, hence the
    /// `#[inline(always)]` on everything that a kernel calls.
    #[inline(always)]
    pub fn dispatch<K: WithSimd>(self, kernel: K) -> K::Output {
        match self {
            // `Arch::dispatch` would also compile each kernel for single floats.
            #[cfg(target_arch = "x86_64")]
            Self::Native(Arch::V4(simd)) => Simd::vectorize(simd, kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Native(Arch::V3(simd)) => Simd::vectorize(simd, kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Native(Arch::Neon(simd)) => Simd::vectorize(simd, kernel),
            #[cfg(test)]
            Self::Wide => kernel.with_simd(pulp::Scalar512b),
            _ => kernel.with_simd(pulp::Scalar128b),
        }
    }

    /// The bound makes the closure `FnOnce` itself. Any other kind is called through a shim that
    /// is not inlined, and so runs without the wider vectors.
    #[inline(always)]
    pub fn dispatch_closure<T>(self, body: impl FnOnce() -> T) -> T {
        self.dispatch(body)
    }

    /// Floats in a vector.
    pub fn lanes(self) -> usize {
        struct Lanes;
        impl WithSimd for Lanes {
            type Output = usize;
            fn with_simd<S: Simd>(self, _: S) -> usize {
                S::F32_LANES
            }
        }
        self.dispatch(Lanes)
    }

    pub fn name(self) -> &'static str {
        match (self, self.lanes()) {
            (Self::Native(_), 16) => "AVX-512",
            (Self::Native(_), 8) => "AVX2",
            (Self::Native(_), _) => "NEON",
            _ => "portable",
        }
    }
}

/// Runs plain loops that the compiler vectorises for the chosen instruction set.
macro_rules! vectorised {
    ($isa:expr, $body:expr) => {
        $isa.dispatch_closure(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorised;

/// `a * b + c`, fused only where the hardware does it.
#[inline(always)]
pub fn multiply_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, c: S::f32s) -> S::f32s {
    if std::any::TypeId::of::<S>() == std::any::TypeId::of::<pulp::Scalar128b>() {
        simd.add_f32s(simd.mul_f32s(a, b), c)
    } else {
        simd.mul_add_e_f32s(a, b, c)
    }
}

/// Asks for a value to be brought into the cache. It may be past the end.
#[inline(always)]
#[allow(unsafe_code, reason = "Rust has no safe way to do this")]
pub fn prefetch<T>(values: &[T], index: usize) {
    let _address = values.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch neither faults nor changes anything.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0)
    }
}
