//! Queues of work on the GPU: their order, copies, and capture into graphs.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::time::Duration;

use bytemuck::Pod;
use ddpl_shared::error::Result;

use super::driver::CUDA_ERROR_NOT_READY;
use super::library::{Handle, call};
use super::{Device, Memory, Pinned};
use crate::worker::TrainError;

const CU_STREAM_NON_BLOCKING: c_uint = 1;
const CU_EVENT_DEFAULT: c_uint = 0;
const CU_EVENT_DISABLE_TIMING: c_uint = 2;
/// NCCL's own threads go on calling CUDA during a capture.
const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_int = 1;

/// A point in a stream. One that was never recorded counts as reached.
#[derive(Clone, Copy)]
pub struct Event {
    device: &'static Device,
    handle: Handle,
}

impl Event {
    pub fn new(device: &'static Device) -> Result<Self> {
        Self::with_flags(device, CU_EVENT_DISABLE_TIMING)
    }

    fn with_flags(device: &'static Device, flags: c_uint) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(device.driver, cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { device, handle })
    }

    /// Makes the host wait.
    pub fn wait(self, what: &str) -> Result<(), TrainError> {
        let driver = &self.device.driver;
        self.device.wait_until(what, || {
            // SAFETY: the handle is alive.
            match unsafe { (driver.functions.cuEventQuery)(self.handle) } {
                CUDA_ERROR_NOT_READY => Ok(false),
                status => driver.check("work on the GPU", status).map(|()| true),
            }
        })
    }
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub(super) device: &'static Device,
    pub(super) handle: Handle,
    /// Recorded afresh whenever something is to wait for this stream.
    end: Event,
}

impl Stream {
    pub fn new(device: &'static Device) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(device.driver, cuStreamCreate(&mut handle, CU_STREAM_NON_BLOCKING)) }?;
        Ok(Self { device, handle, end: Event::new(device)? })
    }

    pub fn record(self, event: Event) -> Result<()> {
        // SAFETY: the handles are never destroyed.
        unsafe { call!(self.device.driver, cuEventRecord(event.handle, self.handle)) }
    }

    /// Makes this stream's later work wait for all that `other` has queued so far.
    pub fn follow(self, other: Self) -> Result<()> {
        other.record(other.end)?;
        // SAFETY: the handles are never destroyed.
        unsafe { call!(self.device.driver, cuStreamWaitEvent(self.handle, other.end.handle, 0)) }
    }

    /// Makes the host wait for all that is queued.
    pub fn finish(self, what: &str) -> Result<(), TrainError> {
        self.record(self.end)?;
        self.end.wait(what)
    }

    pub fn zero(self, memory: Memory) -> Result<()> {
        // SAFETY: no host memory is involved.
        unsafe {
            call!(self.device.driver, cuMemsetD8Async(memory.address, 0, memory.bytes, self.handle))
        }
    }

    /// Queues a copy of the start of `from`, which must not change until the copy is done.
    pub fn send(self, from: &Pinned, to: Memory) -> Result<()> {
        let from = from[..to.bytes].as_ptr().cast();
        // SAFETY: the source is that long, and is never freed.
        unsafe {
            call!(self.device.driver, cuMemcpyHtoDAsync_v2(to.address, from, to.bytes, self.handle))
        }
    }

    /// Waits for the stream, and for the copy.
    pub fn upload<T: Pod>(self, from: &[T], to: Memory) -> Result<(), TrainError> {
        assert_eq!(size_of_val(from), to.bytes);
        self.finish("the GPU's queued work")?;
        let driver = &self.device.driver;
        let from = from.as_ptr().cast();
        // SAFETY: the source is that long, and outlives the copy. The stream holds nothing else,
        // so the wait depends on no other rank.
        unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(to.address, from, to.bytes, self.handle))?;
            call!(driver, cuStreamSynchronize(self.handle))?;
        }
        Ok(())
    }

    /// Waits for the stream, and for the copy.
    pub fn download<T: Pod>(self, from: Memory, to: &mut [T]) -> Result<(), TrainError> {
        assert_eq!(from.bytes, size_of_val(to));
        self.finish("the GPU's queued work")?;
        let driver = &self.device.driver;
        let to = to.as_mut_ptr().cast();
        // SAFETY: as for `upload`, and any bytes make a valid `T`.
        unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(to, from.address, from.bytes, self.handle))?;
            call!(driver, cuStreamSynchronize(self.handle))?;
        }
        Ok(())
    }

    /// New memory that holds `values`.
    pub fn store<T: Pod>(self, values: &[T]) -> Result<Memory, TrainError> {
        let memory = self.device.allocate(size_of_val(values))?;
        self.upload(values, memory).map(|()| memory)
    }

    /// Records what `queue` puts on this stream, and on those that follow it, instead of running it.
    /// This stream must end by following those others.
    pub fn capture(
        self,
        queue: impl FnOnce() -> Result<(), TrainError>,
    ) -> Result<Graph, TrainError> {
        let driver = &self.device.driver;
        let mut graph = ptr::null_mut();
        let mut handle = ptr::null_mut();
        // SAFETY: the pointers are to live locals, and `graph` is not used once it is destroyed.
        unsafe {
            call!(
                driver,
                cuStreamBeginCapture_v2(self.handle, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            )?;
            let queued = queue();
            let ended = call!(driver, cuStreamEndCapture(self.handle, &mut graph));
            queued?;
            ended?;
            let instantiated = call!(driver, cuGraphInstantiateWithFlags(&mut handle, graph, 0));
            call!(driver, cuGraphDestroy(graph))?;
            instantiated?;
        }
        Ok(Graph { stream: self, handle })
    }
}

pub struct Graph {
    stream: Stream,
    handle: Handle,
}

impl Graph {
    pub fn launch(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { call!(self.stream.device.driver, cuGraphLaunch(self.handle, self.stream.handle)) }
    }

    /// Runs it once, by the GPU's own clock: the host's would count other processes' turns.
    pub(super) fn time(&self, what: &str) -> Result<Duration, TrainError> {
        let stream @ Stream { device, .. } = self.stream;
        let mut milliseconds = 0.0;
        let event = || Event::with_flags(device, CU_EVENT_DEFAULT);
        let (start, end) = (event()?, event()?);
        stream.record(start)?;
        self.launch()?;
        stream.record(end)?;
        end.wait(what)?;
        // SAFETY: the pointer is to a live local, and the events are not used again.
        unsafe {
            call!(device.driver, cuEventElapsedTime(&mut milliseconds, start.handle, end.handle))?;
            call!(device.driver, cuEventDestroy_v2(start.handle))?;
            call!(device.driver, cuEventDestroy_v2(end.handle))?;
        }
        Ok(Duration::from_nanos((milliseconds * 1e6) as u64))
    }
}

/// NCCL cannot finish aborting while a graph holds one of its collectives.
impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. A graph that is running is freed when it ends.
        let _ = unsafe { call!(self.stream.device.driver, cuGraphExecDestroy(self.handle)) };
    }
}
