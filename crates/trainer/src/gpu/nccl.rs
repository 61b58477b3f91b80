//! NCCL's communicator: joining it, queueing collectives, and leaving it whatever the others do.
#![allow(non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, ptr, thread};

use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::error::{Context, Error, ErrorKind, Result};

use super::library::{self, Handle, call, functions};
use super::library_search::{LibrarySearch, LibrarySpec};
use super::{Device, Memory, Stream};
use crate::config::Precision;
use crate::worker::TrainError;

const NCCL_UNIQUE_ID_BYTES: usize = 128;
const ncclUnhandledCudaError: c_int = 1;
const ncclSystemError: c_int = 2;
const ncclRemoteError: c_int = 6;
const ncclInProgress: c_int = 7;
const ncclFloat32: c_int = 7;
const ncclFloat16: c_int = 6;
const ncclBfloat16: c_int = 9;
const ncclSum: c_int = 0;

/// 2.18, as `ncclGetVersion` gives it.
const OLDEST_VERSION: c_int = 21800;
/// An abort can itself wait for the node's other ranks. The exit that follows frees everything.
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// NCCL searches the topology by recursion, and counts on at least 8 MiB.
const STACK_BYTES: usize = 16 << 20;

/// Where rank 0 listens, and the number that proves to it that a caller belongs.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; NCCL_UNIQUE_ID_BYTES]);

functions!(Functions {
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetLastError(Handle) -> *const c_char;
    fn ncclGetUniqueId(*mut UniqueId) -> c_int;
    fn ncclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> c_int;
    fn ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    fn ncclCommAbort(Handle) -> c_int;
    fn ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, Handle, Handle) -> c_int;
    fn ncclBroadcast(*const c_void, *mut c_void, usize, c_int, c_int, Handle, Handle) -> c_int;
});

pub struct Nccl {
    functions: Functions,
    pub origin: String,
}

impl Nccl {
    pub(super) fn load(search: &LibrarySearch, device: &Device) -> Result<&'static Self> {
        let wanted = LibrarySpec {
            name: "NCCL",
            stem: "libnccl",
            majors: vec![2],
            companion: None,
            is_irrevocable: false,
            wheels: ["nvidia-nccl-cu12", "nvidia-nccl-cu13"],
        };
        let (functions, origin) = search.find(device, &wanted, |library| {
            let functions = Functions::bind(library)?;
            let mut version = 0;
            // SAFETY: the pointer is to a live local.
            unsafe { (functions.ncclGetVersion)(&mut version) };
            let shown = |version| format!("{}.{}", version / 10000, version % 10000 / 100);
            if version < OLDEST_VERSION {
                let (found, oldest) = (shown(version), shown(OLDEST_VERSION));
                return Err(format!("it is version {found}, and ddpl needs {oldest} or later"));
            }
            Ok((functions, shown(version)))
        })?;
        Ok(Box::leak(Box::new(Self { functions, origin })))
    }

    fn explain(&self, status: c_int) -> String {
        // SAFETY: both return static strings, and the second ignores its argument.
        let [name, detail] = unsafe {
            [
                (self.functions.ncclGetErrorString)(status),
                (self.functions.ncclGetLastError)(ptr::null_mut()),
            ]
            .map(|text| library::text(text))
        };
        if detail.is_empty() { name } else { format!("{name}: {detail}") }
    }

    fn check(&self, function: &str, status: c_int) -> Result<(), TrainError> {
        let what = || format!("{function} failed: {}", self.explain(status));
        match status {
            0 => Ok(()),
            ncclSystemError | ncclRemoteError => {
                Err(TrainError::LostPeer(io::Error::other(what())))
            }
            // NCCL passes on CUDA's error only as text.
            _ if NodeFault::shown_by(&what()) == Some(NodeFault::Gpu) => {
                Err(Error::new(ErrorKind::NodeFault(NodeFault::Gpu), what()).into())
            }
            ncclUnhandledCudaError => Err(Error::failed(what())
                .note(&self.origin)
                .help("NCCL must be built for a CUDA that the driver and the GPU run")
                .into()),
            _ => Err(Error::failed(what()).note(&self.origin).into()),
        }
    }

    /// A communicator's error, or whether its last call is still in progress.
    fn state(&self, communicator: Handle) -> c_int {
        let mut state = 0;
        // SAFETY: the pointer is to a live local.
        match unsafe { (self.functions.ncclCommGetAsyncError)(communicator, &mut state) } {
            0 => state,
            failure => failure,
        }
    }

    pub fn unique_id(&self) -> Result<UniqueId, TrainError> {
        let mut id = UniqueId([0; NCCL_UNIQUE_ID_BYTES]);
        // SAFETY: the pointer is to a live local.
        unsafe { call!(self, ncclGetUniqueId(&mut id)) }?;
        Ok(id)
    }
}

/// Runs a call that may block for ever on a thread of its own, in the device's context.
fn beside<T: Send + 'static>(
    device: &Device,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<mpsc::Receiver<T>> {
    let enter = device.driver.functions.cuCtxSetCurrent;
    let context = device.context.expose_provenance();
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().name("nccl-call".into()).stack_size(STACK_BYTES).spawn(move || {
        // SAFETY: the context is never released, and any thread may use it.
        unsafe { enter(ptr::with_exposed_provenance_mut(context)) };
        sender.send(call())
    })?;
    Ok(receiver)
}

pub struct Communicator {
    nccl: &'static Nccl,
    device: &'static Device,
    handle: Handle,
}

impl Communicator {
    pub fn join(
        nccl: &'static Nccl,
        device: &'static Device,
        id: UniqueId,
        rank: usize,
        ranks: usize,
    ) -> Result<Self, TrainError> {
        let joining = beside(device, move || {
            let mut handle = ptr::null_mut();
            // SAFETY: the pointer is to a live local.
            let mut status = unsafe {
                (nccl.functions.ncclCommInitRank)(&mut handle, ranks as c_int, id, rank as c_int)
            };
            // NCCL keeps the call's state in this thread, which must outlive it.
            while status == ncclInProgress {
                thread::sleep(JOIN_POLL_INTERVAL);
                status = nccl.state(handle);
            }
            nccl.check("ncclCommInitRank", status).map(|()| handle.expose_provenance())
        });
        let joining = joining.or_failed("cannot start a thread")?;
        let mut joined = None;
        device.wait_until("the other ranks to join NCCL", || {
            joined = joining.try_recv().ok();
            Ok(joined.is_some())
        })?;
        let handle = joined.unwrap_or_else(|| unreachable!("the wait ends with an answer"))?;
        Ok(Self { nccl, device, handle: ptr::with_exposed_provenance_mut(handle) })
    }

    /// Under `NCCL_COMM_BLOCKING=0` a call may return before its work is on the stream.
    fn finish_call(&self, function: &str, mut status: c_int) -> Result<(), TrainError> {
        self.device.wait_until(function, || {
            if status == ncclInProgress {
                status = self.nccl.state(self.handle);
            }
            Ok(status != ncclInProgress)
        })?;
        self.nccl.check(function, status)
    }

    /// Sums in place.
    pub fn all_reduce(
        &self,
        values: Memory,
        precision: Precision,
        stream: Stream,
    ) -> Result<(), TrainError> {
        let at = values.pointer();
        let count = values.bytes / precision.bytes();
        let kind = match precision {
            Precision::F32 | Precision::Tf32 => ncclFloat32,
            Precision::Bf16 => ncclBfloat16,
            Precision::F16 => ncclFloat16,
        };
        let call = self.nccl.functions.ncclAllReduce;
        // SAFETY: no host memory is involved.
        let status = unsafe { call(at, at, count, kind, ncclSum, self.handle, stream.handle) };
        self.finish_call("ncclAllReduce", status)
    }

    /// Replaces f32 values with rank 0's.
    pub fn broadcast(&self, values: Memory, stream: Stream) -> Result<(), TrainError> {
        let at = values.pointer();
        let count = values.bytes / size_of::<f32>();
        let call = self.nccl.functions.ncclBroadcast;
        // SAFETY: no host memory is involved.
        let status = unsafe { call(at, at, count, ncclFloat32, 0, self.handle, stream.handle) };
        self.finish_call("ncclBroadcast", status)
    }

    /// Fails once a queued collective can no longer finish.
    pub fn health(&self) -> io::Result<()> {
        match self.nccl.state(self.handle) {
            0 | ncclInProgress => Ok(()),
            status => Err(io::Error::other(self.nccl.explain(status))),
        }
    }
}

/// Destroying a communicator would wait for its collectives, and for the other ranks.
impl Drop for Communicator {
    fn drop(&mut self) {
        let abort = self.nccl.functions.ncclCommAbort;
        let handle = self.handle.expose_provenance();
        // SAFETY: the handle is not used again.
        let aborting =
            beside(self.device, move || unsafe { abort(ptr::with_exposed_provenance_mut(handle)) });
        if let Ok(aborted) = aborting {
            let _ = aborted.recv_timeout(ABORT_TIMEOUT);
        }
    }
}
