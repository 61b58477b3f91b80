//! The instruction set, chosen at run time.

use pulp::{Arch, Simd};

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

/// Compiles a kernel for each instruction set, and runs the chosen one. Only inlined code is compiled so,
/// hence the `#[inline(always)]` on everything that a kernel calls.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident: $S:ident| $body:expr) => {{
        use pulp::Arch;
        use $crate::backend::cpu::isa::{Isa, enable};
        macro_rules! on {
            ($value:expr, $type:ty) => {{
                type $S = $type;
                let $simd: $S = $value;
                enable(
                    $simd,
                    #[inline(always)]
                    move || $body,
                )
            }};
        }
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Native(Arch::V4(simd)) => on!(simd, pulp::x86::V4),
            #[cfg(target_arch = "x86_64")]
            Isa::Native(Arch::V3(simd)) => on!(simd, pulp::x86::V3),
            #[cfg(target_arch = "aarch64")]
            Isa::Native(Arch::Neon(simd)) => on!(simd, pulp::aarch64::Neon),
            #[cfg(test)]
            Isa::Wide => on!(pulp::Scalar512b, pulp::Scalar512b),
            _ => on!(pulp::Scalar128b, pulp::Scalar128b),
        }
    }};
}
pub(super) use with_simd;

/// The bound makes the closure `FnOnce` itself. Any other kind is called through a shim that
/// is not inlined, and so runs without the wider vectors.
#[inline(always)]
pub fn enable<T>(simd: impl Simd, body: impl FnOnce() -> T) -> T {
    simd.vectorize(body)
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

    /// Runs a closure that is compiled for this instruction set, if it is inlined.
    #[inline(always)]
    pub fn run<T>(self, body: impl FnOnce() -> T) -> T {
        with_simd!(self, |_simd: _S| body())
    }

    /// Floats in a vector.
    pub fn lanes(self) -> usize {
        with_simd!(self, |_simd: S| S::F32_LANES)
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
        $isa.run(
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
