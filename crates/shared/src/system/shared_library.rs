//! Binding a shared library's functions, all at once, so that none can turn out to be missing later.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};

pub type Handle = *mut c_void;

/// Declares a table of C functions, and a `bind` that fills it from a library.
#[macro_export]
macro_rules! functions {
    ($table:ident { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            /// The library must stay loaded for as long as the table is used.
            pub(crate) fn bind(library: &libloading::Library) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the signature is the one in NVIDIA's header.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| format!("it has no {}, so it is too old", stringify!($name)))?,
                )*})
            }
        }
    };
}
pub use functions;

/// Calls a function from the table of a library, and has the library's `check` judge the status.
/// Needs an `unsafe` block.
#[macro_export]
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $library.check(stringify!($name), ($library.functions.$name)($($argument),*))
    };
}
pub use call;

/// # Safety
/// `pointer` is null, or points to a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().trim().into()
}

/// The C string at the start of a buffer.
pub fn text_in(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().trim().into()
}

/// Fails with the loader's own reason, which libloading keeps in the error's source.
pub fn open(file: &std::path::Path) -> Result<libloading::Library, String> {
    // SAFETY: the initialisers of NVIDIA's libraries ask nothing of the process that loads them.
    unsafe { libloading::Library::new(file) }.map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })
}
