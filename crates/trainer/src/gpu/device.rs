//! One GPU's context, and the one way in which the host waits for it.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::time::{Duration, Instant};
use std::{fmt, io, ptr, thread};

use ddpl_shared::error::{Error, ErrorKind, Result};
use ddpl_shared::system::suspend_aware_clock::SuspendAwareClock;
use ddpl_shared::text::duration::brief;

use super::driver::Driver;
use super::library::{self, Handle, call};
use crate::config::Precision;
use crate::worker::TrainError;

const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;

/// This is Volta, the generation of the V100.
const OLDEST_CAPABILITY: i32 = 70;
const OLDEST_CAPABILITY_OF_CUDA_13: i32 = 75;
const AMPERE: i32 = 80;
/// As long as a rank on CPUs waits for its peers.
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// A sleep overshoots by about as long as a small model's step takes, so short waits spin.
const SPIN_TIME: Duration = Duration::from_millis(2);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

type ErrorCheck = Box<dyn Fn() -> io::Result<()>>;

pub struct Device {
    pub(super) driver: Driver,
    pub(super) context: Handle,
    name: String,
    /// 90 for compute capability 9.0.
    pub capability: i32,
    error_checks: RefCell<Vec<ErrorCheck>>,
    timeout: Cell<Duration>,
}

impl Device {
    pub(super) fn open(index: usize) -> Result<&'static Self> {
        let driver = Driver::load()?;
        let mut device = 0;
        let mut name = [0_u8; 256];
        let mut context = ptr::null_mut();
        let (mut major, mut minor) = (0, 0);
        // SAFETY: every pointer is to a live local, and the name's length is given.
        let mut open = || unsafe {
            call!(driver, cuDeviceGet(&mut device, index as c_int))?;
            call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
            for (value, attribute) in [
                (&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                call!(driver, cuDeviceGetAttribute(value, attribute, device))?;
            }
            // The libraries work in the primary context.
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(driver, cuCtxSetCurrent(context))
        };
        open().map_err(|error| {
            Error::new(
                ErrorKind::UnusableGpu,
                format_args!("cannot open GPU {index} of those that this task sees"),
            )
            .note(error.headline())
            .help("compare CUDA_VISIBLE_DEVICES with nvidia-smi, and see what else runs on it")
        })?;
        let name = library::text_in(&name);
        let capability = 10 * major + minor;
        if capability < OLDEST_CAPABILITY {
            return Err(Error::input(format_args!(
                "the {name} has compute capability {major}.{minor}, and ddpl needs 7.0 or later"
            ))
            .help("ask for a V100 or anything newer"));
        }
        Ok(Box::leak(Box::new(Self {
            driver,
            context,
            name,
            capability,
            error_checks: RefCell::default(),
            timeout: Cell::new(TIMEOUT),
        })))
    }

    /// The versions of CUDA whose libraries run on this driver and GPU, best first.
    pub(super) fn cuda_majors(&self) -> Vec<i32> {
        let runs_13 =
            self.driver.version.0 >= 13 && self.capability >= OLDEST_CAPABILITY_OF_CUDA_13;
        if runs_13 { vec![13, 12] } else { vec![12] }
    }

    pub fn supports(&self, precision: Precision) -> bool {
        matches!(precision, Precision::F32 | Precision::F16) || self.capability >= AMPERE
    }

    pub fn driver_version(&self) -> String {
        format!("{}.{}", self.driver.version.0, self.driver.version.1)
    }

    /// Bounds each later wait.
    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout.set(timeout);
    }

    /// Makes every wait end as soon as `check` fails.
    pub fn watch(&self, check: impl Fn() -> io::Result<()> + 'static) {
        self.error_checks.borrow_mut().push(Box::new(check));
    }

    /// The driver's own waits would never end if the GPU were waiting for a dead rank.
    pub(super) fn wait_until(
        &self,
        what: &str,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<(), TrainError> {
        let start = Instant::now();
        let mut clock = SuspendAwareClock::new(start);
        while !is_done()? {
            let waited = clock.now() - start;
            if waited < SPIN_TIME {
                thread::yield_now();
            } else if waited < self.timeout.get() {
                for check in self.error_checks.borrow().iter() {
                    check().map_err(TrainError::LostPeer)?;
                }
                thread::sleep(POLL_INTERVAL);
            } else {
                return Err(Error::failed(format_args!(
                    "waited {} for {what}",
                    brief(self.timeout.get())
                ))
                .help("test the GPUs and their network with `srun ddpl doctor`")
                .into());
            }
        }
        Ok(())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
