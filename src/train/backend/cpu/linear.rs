//! Fully connected layers: `y = x * transpose(w) + b`, with `w` as `[outputs][inputs]`.

use rayon::prelude::*;

use super::isa::{Isa, vectorised};
use super::panels::Panels;
use super::pointwise::{add, relu, relu_backward};
use super::product::{Axis, Offsets};
use super::{Backward, CpuStage, Forward};
use crate::error::Result;

/// A multiple of every tile height.
const ROW_GROUP: usize = 24;

pub struct Linear {
    isa: Isa,
    inputs: usize,
    outputs: usize,
    relu: bool,
    transposed_weights: Panels,
    /// The inputs, and then the weights, during the backward pass.
    wide: Panels,
    consecutive: Offsets,
    input_rows: Offsets,
    output_rows: Offsets,
}

impl Linear {
    pub fn new(
        isa: Isa,
        inputs: usize,
        outputs: usize,
        relu: bool,
        capacity: usize,
    ) -> Result<Self> {
        Ok(Self {
            isa,
            inputs,
            outputs,
            relu,
            transposed_weights: Panels::new(isa, inputs, outputs)?,
            wide: Panels::new(isa, capacity.max(outputs), inputs)?,
            consecutive: Offsets::line(inputs.max(outputs), 1),
            input_rows: Offsets::line(capacity, inputs),
            output_rows: Offsets::line(capacity, outputs),
        })
    }
}

/// Shares the rows of `out` between the threads.
fn by_rows(
    out: &mut [f32],
    columns: usize,
    rows: &Offsets,
    multiply: impl Fn(Axis, &mut [f32]) + Sync,
) {
    let each = (out.len() / columns).div_ceil(rayon::current_num_threads());
    let each = if each > 4 * ROW_GROUP { each.next_multiple_of(ROW_GROUP) } else { each };
    out.par_chunks_mut(each * columns).enumerate().for_each(|(index, out)| {
        multiply(rows.part(index * each..index * each + out.len() / columns), out);
    });
}

impl CpuStage for Linear {
    fn forward(&mut self, Forward { parameters, x, y, .. }: Forward) {
        let (weights, bias) = parameters.split_at(self.inputs * self.outputs);
        self.transposed_weights.pack_transposed(weights);
        by_rows(y, self.outputs, &self.input_rows, |rows, y| {
            self.transposed_weights.multiply(
                x,
                rows,
                self.consecutive.part(0..self.inputs),
                Some(bias),
                y,
            );
            if self.relu {
                vectorised!(self.isa, relu(y));
            }
        });
    }

    fn backward(&mut self, Backward { parameters, x, y, dy, dx, gradients, .. }: Backward) {
        let Self { isa, inputs, outputs, .. } = *self;
        let samples = x.len() / inputs;
        let (weight_gradients, bias_gradients) = gradients.split_at_mut(inputs * outputs);
        bias_gradients.fill(0.0);
        vectorised!(isa, {
            if self.relu {
                relu_backward(y, dy);
            }
            for row in dy.chunks_exact(outputs) {
                add(row, bias_gradients);
            }
        });
        // dw = transpose(dy) * x
        self.wide.pack(samples, x, |sample| sample * inputs);
        by_rows(weight_gradients, inputs, &self.consecutive, |rows, out| {
            self.wide.multiply(dy, rows, self.output_rows.part(0..samples), None, out);
        });
        // dx = dy * w
        if let Some(dx) = dx {
            self.wide.pack(outputs, parameters, |output| output * inputs);
            by_rows(dx, inputs, &self.output_rows, |rows, out| {
                self.wide.multiply(dy, rows, self.consecutive.part(0..outputs), None, out);
            });
        }
    }
}
