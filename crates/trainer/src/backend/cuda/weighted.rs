//! A convolution or a linear layer: a product by one of NVIDIA's libraries, then an activation.

use ddpl_shared::error::Result;

use super::activation::ActivationStage;
use super::gradient::Gradient;
use super::kernels::{BLOCK, Kernels, PACK, threads};
use super::layout::{StageLayout, padded};
use super::parameters::Parameters;
use super::tensor::GpuTensor;
use crate::config::Precision;
use crate::gpu::cudnn::{Convolution, Pass, Plan, Planner};
use crate::gpu::{Matrix, Memory, StreamContext};
use crate::model::{Op, Window};
use crate::worker::TrainError;

/// cuDNN's scratch memory for each lane.
#[derive(Clone, Copy)]
pub struct Workspaces {
    pub main: Memory,
    pub side: Memory,
}

struct Plans {
    output: Plan,
    filter_gradient: Plan,
    /// The first layer needs none.
    input_gradient: Option<Plan>,
}

pub struct WeightedStage {
    x: GpuTensor,
    /// A linear layer has none, since cuBLAS needs no plan.
    plans: Option<Plans>,
    /// Its input is the product, which without pooling is in the place of its output.
    activation: ActivationStage,
    dy: Memory,
    /// The product's gradient: in the place of the product if that is pooled, and else of `dy`.
    d_product: Memory,
    /// Empty if nothing needs it.
    dx: Memory,
    weights: Memory,
    biases: Memory,
    weight_gradients: Memory,
    bias_gradients: Memory,
    bias_shares: Memory,
}

impl WeightedStage {
    /// Adds a part to `of_x`, which is absent if the input needs no gradient.
    pub fn new(
        kernels: &Kernels,
        stage: &StageLayout,
        parameters: &Parameters,
        [x, y]: [GpuTensor; 2],
        (dy, of_x): (Memory, Option<&mut Gradient>),
        planner: &mut Planner,
    ) -> Result<Self, TrainError> {
        let gpu = kernels.gpu;
        let precision = kernels.precision;
        let (window, relu, pool) = match stage.op {
            Op::Conv { window, relu, pool, .. } => (Some(window), relu, pool),
            op => (None, op == Op::Linear { relu: true }, None),
        };
        let shape = window.map_or(y.shape, |window| window.slide(x.shape, y.shape.channels));
        let product = if pool.is_some() { GpuTensor::new(kernels, x.rows, shape)? } else { y };
        let activation = ActivationStage::new(kernels, product, y, relu, pool)?;
        // A strided 1x1 convolution reads only some pixels. If another part has them all, its
        // gradient can leave out the zeros of the rest.
        let stride = match (window, &of_x) {
            (Some(Window { kernel: 1, padding: 0, stride }), Some(of_x)) if !of_x.is_empty() => {
                stride
            }
            _ => 1,
        };
        let read = Window { kernel: 1, stride, padding: 0 }.slide(x.shape, x.shape.channels);
        let mut dx = Memory::NONE;
        if let Some(of_x) = of_x {
            dx = GpuTensor::new(kernels, x.rows, read)?.memory;
            of_x.add(dx, stride);
        }
        let weights = parameters.working.elements(&stage.weights, precision.bytes());
        let biases = match stage.biases.len() {
            0 => Memory::NONE,
            _ => parameters.master.elements(&stage.biases, size_of::<f32>()),
        };
        let mut new = Self {
            x,
            plans: None,
            dy,
            d_product: if pool.is_some() { product.memory } else { dy },
            dx,
            weights,
            biases,
            weight_gradients: parameters.gradients.of(&stage.weights),
            bias_gradients: parameters.gradients.of(&stage.biases),
            bias_shares: gpu.device.allocate(activation.shares() as usize * biases.bytes)?,
            activation,
        };
        if let Some(window) = window {
            let input = padded(x.shape);
            let filters = padded(y.shape).channels;
            let convolution = Convolution { samples: x.rows, input, filters, window, precision };
            let window = Window { stride: window.stride / stride, ..window };
            let to_read_pixels = Convolution { input: padded(read), window, ..convolution };
            new.plans = Some(new.plan(kernels, &convolution, &to_read_pixels, planner)?);
        }
        Ok(new)
    }

    fn plan(
        &self,
        kernels: &Kernels,
        convolution: &Convolution,
        to_read_pixels: &Convolution,
        planner: &mut Planner,
    ) -> Result<Plans, TrainError> {
        let gpu = kernels.gpu;
        // Trials work on these, none of which holds anything yet.
        let scratch = [self.x.memory, self.weight_gradients, self.activation.x.memory];
        let mut plan = |lane: &StreamContext, convolution, pass| {
            for memory in scratch {
                lane.stream.zero(memory)?;
            }
            planner.plan(gpu.dnn(lane)?, convolution, pass, scratch)
        };
        Ok(Plans {
            output: plan(&gpu.main, convolution, Pass::Output)?,
            filter_gradient: plan(&gpu.side, convolution, Pass::FilterGradient)?,
            input_gradient: if self.dx.bytes > 0 {
                Some(plan(&gpu.main, to_read_pixels, Pass::InputGradient)?)
            } else {
                None
            },
        })
    }

    /// For the main lane, and for the side lane.
    pub fn workspace_bytes(&self) -> [usize; 2] {
        self.plans.as_ref().map_or([0; 2], |plans| {
            let backward = plans.input_gradient.as_ref().map_or(0, |plan| plan.workspace_bytes);
            [plans.output.workspace_bytes.max(backward), plans.filter_gradient.workspace_bytes]
        })
    }

    /// Views the weights as a matrix with a row for each output.
    fn matrix(&self, weights: Memory, precision: Precision) -> Matrix {
        Matrix::new(
            weights,
            precision,
            padded(self.activation.x.shape).channels,
            padded(self.x.shape).size(),
        )
    }

    pub fn forward(&self, kernels: &Kernels, workspaces: Workspaces) -> Result<()> {
        let x = self.x;
        let product = self.activation.x;
        let precision = kernels.precision;
        match &self.plans {
            Some(plans) => {
                plans.output.run([x.memory, self.weights, product.memory], workspaces.main)?
            }
            None => kernels.gpu.main.blas.multiply(
                x.matrix(precision),
                self.matrix(self.weights, precision).transposed(),
                product.matrix(precision),
            )?,
        }
        if self.is_bare() { Ok(()) } else { self.activation.forward(kernels, self.biases) }
    }

    /// Whether the product is all there is to it.
    fn is_bare(&self) -> bool {
        self.biases.bytes == 0 && !self.activation.changes_gradients()
    }

    /// The parameters' gradients are ready on the side lane.
    pub fn backward(&self, kernels: &Kernels, workspaces: Workspaces) -> Result<()> {
        let main = &kernels.gpu.main;
        let side = &kernels.gpu.side;
        let precision = kernels.precision;
        let x = self.x;
        let d_product = GpuTensor { memory: self.d_product, ..self.activation.x };
        if !self.is_bare() {
            let changed =
                if self.activation.changes_gradients() { self.d_product } else { Memory::NONE };
            self.activation.backward(kernels, self.dy, changed, self.bias_shares)?;
        }
        side.stream.follow(main.stream)?;
        match &self.plans {
            Some(plans) => {
                if let Some(plan) = &plans.input_gradient {
                    plan.run([self.dx, self.weights, d_product.memory], workspaces.main)?;
                }
                let operands = [x.memory, self.weight_gradients, d_product.memory];
                plans.filter_gradient.run(operands, workspaces.side)?;
            }
            None => {
                let d_product = d_product.matrix(precision);
                if self.dx.bytes > 0 {
                    let dx = GpuTensor { memory: self.dx, ..x }.matrix(precision);
                    main.blas.multiply(d_product, self.matrix(self.weights, precision), dx)?;
                }
                let gradients = self.matrix(self.weight_gradients, Precision::F32);
                side.blas.multiply(d_product.transposed(), x.matrix(precision), gradients)?;
            }
        }
        let bias_packs = (self.biases.bytes / size_of::<[f32; PACK]>()) as u32;
        if bias_packs == 0 {
            return Ok(());
        }
        kernels.sum_bias_shares.launch(
            side.stream,
            threads(bias_packs * BLOCK),
            &[&self.bias_shares.at(), &self.bias_gradients.at(), &self.activation.shares()],
        )
    }
}
