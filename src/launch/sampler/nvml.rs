//! What NVIDIA's management library says of the GPUs. It makes no CUDA context.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint};
use std::ptr;

use ddpl_shared::system::job_memory::MemoryUse;
use ddpl_shared::system::shared_library::{self, Handle};

use crate::performance::sample::{GpuSample, Throttle};

const SM_CLOCK: c_int = 1;
const UNCORRECTED: c_int = 1;
const SINCE_THE_DRIVER_LOADED: c_int = 0;
const XID_EVENT: u64 = 0x8;
/// The bits of the reasons for a lower clock. The hardware's is set for heat as well.
const THROTTLES: [(u64, Throttle); 3] =
    [(0x20 | 0x40, Throttle::Heat), (0x8 | 0x80, Throttle::Hardware), (0x4, Throttle::PowerCap)];
const UUID_BYTES: c_uint = 96;
const MAX_EVENTS: usize = 64;
const FUNCTION_NOT_FOUND: c_int = 13;

#[repr(C)]
pub struct Event {
    device: Handle,
    kind: u64,
    data: u64,
    instances: [c_uint; 2],
}

/// Drivers add functions and remove them. One that is missing fails when it is called, as one does
/// that the GPU does not support.
macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Functions {
            fn bind(library: &libloading::Library) -> Self {
                Self {$($name: {
                    extern "C" fn missing($(_: $argument),*) -> c_int {
                        FUNCTION_NOT_FOUND
                    }
                    // SAFETY: the signature is the one in NVIDIA's header.
                    unsafe { library.get(stringify!($name)) }.map_or(missing as _, |found| *found)
                },)*}
            }
        }
    };
}

functions! {
    fn nvmlInit_v2();
    fn nvmlDeviceGetCount_v2(*mut c_uint);
    fn nvmlDeviceGetHandleByIndex_v2(c_uint, *mut Handle);
    fn nvmlDeviceGetUUID(Handle, *mut c_char, c_uint);
    fn nvmlDeviceGetUtilizationRates(Handle, *mut [c_uint; 2]);
    fn nvmlDeviceGetMemoryInfo(Handle, *mut [u64; 3]);
    fn nvmlDeviceGetPowerUsage(Handle, *mut c_uint);
    fn nvmlDeviceGetClockInfo(Handle, c_int, *mut c_uint);
    fn nvmlDeviceGetMaxClockInfo(Handle, c_int, *mut c_uint);
    fn nvmlDeviceGetCurrentClocksEventReasons(Handle, *mut u64);
    fn nvmlDeviceGetCurrentClocksThrottleReasons(Handle, *mut u64);
    fn nvmlDeviceGetTotalEccErrors(Handle, c_int, c_int, *mut u64);
    fn nvmlDeviceGetComputeRunningProcesses_v3(Handle, *mut c_uint, Handle);
    fn nvmlEventSetCreate(*mut Handle);
    fn nvmlDeviceRegisterEvents(Handle, u64, Handle);
    fn nvmlEventSetWait_v2(Handle, *mut Event, c_uint);
}

pub struct Gpus {
    functions: Functions,
    /// This process may open these. They are in the order of the bus.
    devices: Vec<Device>,
    /// CUDA puts the fastest first, so among unequal GPUs an index says nothing.
    has_cudas_order: bool,
    events: Handle,
    _library: libloading::Library,
}

struct Device {
    handle: Handle,
    uuid: String,
    /// It had so many at its first sample.
    earlier_ecc_errors: Option<u64>,
}

/// What `call` writes to its argument, if it succeeds.
fn ask<T: Default>(call: impl FnOnce(*mut T) -> c_int) -> Option<T> {
    let mut value = T::default();
    (call(&mut value) == 0).then_some(value)
}

/// Calls a function of NVML's with these arguments, and a place for its answer.
macro_rules! query {
    ($function:expr $(, $argument:expr)*) => { ask(|out| $function($($argument,)* out)) };
}

impl Gpus {
    pub fn open() -> Option<Self> {
        let library = shared_library::open("libnvidia-ml.so.1".as_ref()).ok()?;
        let functions = Functions::bind(&library);
        // SAFETY: the pointers are to live locals, and the text's length is its buffer's.
        unsafe {
            ask(|_: *mut ()| (functions.nvmlInit_v2)())?;
            let device = |index| {
                let handle = query!(functions.nvmlDeviceGetHandleByIndex_v2, index)?;
                let mut text = [0; UUID_BYTES as usize];
                (functions.nvmlDeviceGetUUID)(handle, text.as_mut_ptr().cast(), UUID_BYTES);
                let uuid = shared_library::text_in(&text);
                Some(Device { handle, uuid, earlier_ecc_errors: None })
            };
            let devices: Vec<_> =
                (0..query!(functions.nvmlDeviceGetCount_v2)?).filter_map(device).collect();
            let events = query!(functions.nvmlEventSetCreate).unwrap_or(ptr::null_mut());
            let size = |device: &Device| {
                query!(functions.nvmlDeviceGetMemoryInfo, device.handle).map(|[total, ..]| total)
            };
            let has_cudas_order = devices.iter().all(|device| size(device) == size(&devices[0]))
                || std::env::var_os("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
            Some(Self { functions, devices, has_cudas_order, events, _library: library })
        }
    }

    fn take_xids(&self) -> Vec<(Handle, u64)> {
        let next = || {
            let mut event = Event { device: ptr::null_mut(), kind: 0, data: 0, instances: [0; 2] };
            // SAFETY: the set is NVML's own, and the event a live local.
            let is_there = !self.events.is_null()
                && unsafe { (self.functions.nvmlEventSetWait_v2)(self.events, &mut event, 0) } == 0;
            is_there.then_some((event.device, event.data))
        };
        std::iter::from_fn(next).take(MAX_EVENTS).collect()
    }

    /// `names` are as in `CUDA_VISIBLE_DEVICES`.
    pub fn sample(&mut self, names: &[String]) -> Vec<GpuSample> {
        let (xids, nvml) = (self.take_xids(), &self.functions);
        let sample = |name: &String| {
            let Device { handle, uuid, earlier_ecc_errors } = match name.parse::<usize>() {
                Ok(index) => self.devices.get_mut(index).filter(|_| self.has_cudas_order),
                Err(_) => self.devices.iter_mut().find(|device| device.uuid.starts_with(name)),
            }?;
            let (gpu, mut processes) = (*handle, 0);
            // SAFETY: the handles are NVML's own, and the pointers are to live locals with the
            // layout of its structures. With room for no process, it only counts them.
            unsafe {
                if earlier_ecc_errors.is_none() && !self.events.is_null() {
                    (nvml.nvmlDeviceRegisterEvents)(gpu, XID_EVENT, self.events);
                }
                let count_processes = nvml.nvmlDeviceGetComputeRunningProcesses_v3;
                count_processes(gpu, &mut processes, ptr::null_mut());
                let [limit, _, used] =
                    query!(nvml.nvmlDeviceGetMemoryInfo, gpu).unwrap_or_default();
                let clock = query!(nvml.nvmlDeviceGetClockInfo, gpu, SM_CLOCK);
                let highest = query!(nvml.nvmlDeviceGetMaxClockInfo, gpu, SM_CLOCK);
                // Older drivers have only the second name, which CUDA 13 has deprecated.
                let reasons = query!(nvml.nvmlDeviceGetCurrentClocksEventReasons, gpu)
                    .or_else(|| query!(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu))
                    .unwrap_or(0);
                let ecc = query!(
                    nvml.nvmlDeviceGetTotalEccErrors,
                    gpu,
                    UNCORRECTED,
                    SINCE_THE_DRIVER_LOADED
                )
                .unwrap_or(0);
                let milliwatts = query!(nvml.nvmlDeviceGetPowerUsage, gpu).unwrap_or(0);
                Some(GpuSample {
                    name: name.clone(),
                    uuid: uuid.clone(),
                    busy: query!(nvml.nvmlDeviceGetUtilizationRates, gpu)
                        .map(|[kernels, _]| f64::from(kernels) / 100.0),
                    memory: MemoryUse { used, limit },
                    watts: f64::from(milliwatts) / 1e3,
                    processes,
                    speed: clock.zip(highest).map(|(now, most)| now as f64 / most.max(1) as f64),
                    throttle: THROTTLES
                        .into_iter()
                        .find_map(|(bits, why)| (reasons & bits != 0).then_some(why)),
                    ecc_errors: ecc.saturating_sub(*earlier_ecc_errors.get_or_insert(ecc)),
                    xids: xids.iter().filter_map(|&(of, xid)| (of == gpu).then_some(xid)).collect(),
                })
            }
        };
        names.iter().filter_map(sample).collect()
    }
}
