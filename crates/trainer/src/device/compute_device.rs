//! Choosing between the CPU and the GPU, and the precision.

use ddpl_shared::channel::Client;
use ddpl_shared::error::{Context, Error, Result};

use crate::config::{DeviceChoice, Precision, TrainConfig};
use crate::gpu::Gpu;

pub enum ComputeDevice {
    Cpu,
    Gpu(Box<Gpu>, Precision),
}

impl ComputeDevice {
    /// `open` is absent if there is no GPU.
    pub fn choose(
        wishes: &TrainConfig,
        open: Option<impl FnOnce() -> Result<Gpu>>,
    ) -> Result<Self> {
        let gpu = match (wishes.device, open) {
            (DeviceChoice::Cpu, _) | (DeviceChoice::Auto, None) => return Ok(Self::Cpu),
            (_, Some(open)) => open()?,
            (DeviceChoice::Cuda, None) => {
                return Err(Error::input("`train.device` is \"cuda\", but this worker has no GPU").help(
                    "under Slurm, ask for GPUs with --gres=gpu:N; elsewhere, check CUDA_VISIBLE_DEVICES",
                ));
            }
        };
        let device = gpu.device;
        let precision = match wishes.precision {
            Some(precision) if !device.supports(precision) => {
                return Err(Error::input(format_args!(
                    "`train.precision` is \"{precision}\", which the {device} does not have"
                ))
                .help("use \"auto\", which takes f16 on such a GPU"));
            }
            Some(precision) => precision,
            None if device.supports(Precision::Bf16) => Precision::Bf16,
            None => Precision::F16,
        };
        Ok(Self::Gpu(Box::new(gpu), precision))
    }

    /// What all ranks must have in common.
    pub fn kind(&self) -> String {
        match self {
            Self::Cpu => "on the CPU".into(),
            Self::Gpu(_, precision) => format!("on a GPU in {precision}"),
        }
    }
}

/// Opens a GPU so that every wait for it ends when the agent hangs up, as it does when any rank
/// fails.
pub fn open_gpu(index: usize, channel: &Client) -> Result<Gpu> {
    let gpu = Gpu::open(index)?;
    gpu.device.watch(channel.disconnect_check().or_failed("cannot watch the channel")?);
    Ok(gpu)
}
