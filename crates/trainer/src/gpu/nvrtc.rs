//! Compiling kernels for the GPU at hand.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use ddpl_shared::error::{Context, Error, Result};

use super::Device;
use super::library::{self, Handle, call, functions};
use super::library_search::{LibrarySearch, LibrarySpec};

functions!(Functions {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetErrorString(c_int) -> *const c_char;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcCreateProgram(
        *mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
    ) -> c_int;
    fn nvrtcDestroyProgram(*mut Handle) -> c_int;
    fn nvrtcCompileProgram(Handle, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(Handle, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(Handle, *mut c_char) -> c_int;
    fn nvrtcGetCUBINSize(Handle, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(Handle, *mut c_char) -> c_int;
});

pub struct Nvrtc {
    functions: Functions,
    architecture: i32,
    pub origin: String,
}

impl Nvrtc {
    pub fn load(search: &LibrarySearch, device: &Device) -> Result<Self> {
        let wanted = LibrarySpec {
            name: "NVRTC",
            stem: "libnvrtc",
            majors: device.cuda_majors(),
            companion: Some("libnvrtc-builtins"),
            is_irrevocable: false,
            wheels: ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc<14"],
        };
        let ((functions, architecture), origin) = search.find(device, &wanted, |library| {
            let functions = Functions::bind(library)?;
            let mut major = 0;
            let mut minor = 0;
            let mut count = 0;
            // SAFETY: the pointers are to live locals, and the list is as long as NVRTC said.
            let known = unsafe {
                (functions.nvrtcVersion)(&mut major, &mut minor);
                (functions.nvrtcGetNumSupportedArchs)(&mut count);
                let mut known = vec![0; count.max(0) as usize];
                (functions.nvrtcGetSupportedArchs)(known.as_mut_ptr());
                known
            };
            // Machine code also runs on later GPUs of the same generation.
            let generation = device.capability / 10 * 10..=device.capability;
            let architecture = known.into_iter().filter(|known| generation.contains(known)).max();
            let architecture = architecture
                .ok_or(format!("version {major}.{minor} cannot compile for the {device}"))?;
            Ok(((functions, architecture), format!("{major}.{minor}")))
        })?;
        Ok(Self { functions, architecture, origin })
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string.
        let text = unsafe { library::text((self.functions.nvrtcGetErrorString)(status)) };
        Err(Error::failed(format_args!("{function} failed: {text}")).note(&self.origin))
    }

    /// Machine code and not PTX, which a driver older than NVRTC would refuse.
    pub fn compile(&self, source: &str, defines: &[String]) -> Result<Vec<u8>> {
        let options =
            [format!("--gpu-architecture=sm_{}", self.architecture), "--std=c++17".into()];
        let options = options.into_iter().chain(defines.iter().map(|define| format!("-D{define}")));
        let options: Vec<_> =
            options.map(CString::new).collect::<Result<_, _>>().or_failed("invalid option")?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let source = CString::new(source).or_failed("invalid kernel source")?;
        let mut program = ptr::null_mut();
        let mut size = 0;
        let none = ptr::null();
        // SAFETY: the strings outlive the calls, and each buffer is as long as NVRTC said.
        unsafe {
            let name = c"ddpl.cu".as_ptr();
            call!(self, nvrtcCreateProgram(&mut program, source.as_ptr(), name, 0, none, none))?;
            let count = options.len() as c_int;
            if let Err(error) = call!(self, nvrtcCompileProgram(program, count, options.as_ptr())) {
                call!(self, nvrtcGetProgramLogSize(program, &mut size))?;
                let mut log = vec![0_u8; size];
                call!(self, nvrtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
                return Err(error.note(library::text_in(&log)));
            }
            call!(self, nvrtcGetCUBINSize(program, &mut size))?;
            let mut cubin = vec![0_u8; size];
            call!(self, nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()))?;
            call!(self, nvrtcDestroyProgram(&mut program))?;
            Ok(cubin)
        }
    }
}
