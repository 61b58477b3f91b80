//! Describing one pass of a convolution to cuDNN.

use std::ffi::c_int;
use std::fmt;
use std::rc::Rc;

use ddpl_shared::error::Result;

use super::Dnn;
use super::descriptor::{AttributeValue, Descriptor};
use crate::config::Precision;
use crate::model::{Shape, Window};

const CUDNN_DATA_FLOAT: c_int = 0;
const CUDNN_DATA_HALF: c_int = 2;
const CUDNN_DATA_BFLOAT16: c_int = 9;
const CUDNN_CROSS_CORRELATION: c_int = 1;

const CUDNN_BACKEND_TENSOR_DESCRIPTOR: c_int = 17;
const CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT: c_int = 900;
const CUDNN_ATTR_TENSOR_DATA_TYPE: c_int = 901;
const CUDNN_ATTR_TENSOR_DIMENSIONS: c_int = 902;
const CUDNN_ATTR_TENSOR_STRIDES: c_int = 903;
const CUDNN_ATTR_TENSOR_UNIQUE_ID: c_int = 906;

const CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR: c_int = 1;
const CUDNN_ATTR_CONVOLUTION_COMP_TYPE: c_int = 100;
const CUDNN_ATTR_CONVOLUTION_CONV_MODE: c_int = 101;
const CUDNN_ATTR_CONVOLUTION_DILATIONS: c_int = 102;
const CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES: c_int = 103;
const CUDNN_ATTR_CONVOLUTION_POST_PADDINGS: c_int = 104;
const CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS: c_int = 105;
const CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS: c_int = 106;

const CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR: c_int = 10;
const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA: c_int = 700;
const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA: c_int = 701;
const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC: c_int = 702;
const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W: c_int = 703;
const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X: c_int = 704;
const CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y: c_int = 705;

const CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR: c_int = 12;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA: c_int = 706;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA: c_int = 707;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC: c_int = 708;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W: c_int = 709;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX: c_int = 710;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY: c_int = 711;

const CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR: c_int = 11;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA: c_int = 712;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA: c_int = 713;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC: c_int = 714;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW: c_int = 715;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X: c_int = 716;
const CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY: c_int = 717;

const CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR: c_int = 15;
const CUDNN_ATTR_OPERATIONGRAPH_HANDLE: c_int = 800;
const CUDNN_ATTR_OPERATIONGRAPH_OPS: c_int = 801;

/// These name the input, the filters and the output, or their gradients.
pub const TENSOR_IDS: [usize; 3] = [1, 2, 3];
const ALIGNMENT: usize = 16;

/// Which of the three tensors is computed from the other two.
#[derive(Clone, Copy, Debug)]
pub enum Pass {
    Output,
    InputGradient,
    FilterGradient,
}

/// Every tensor has its channels last, and starts on a multiple of 16 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub samples: usize,
    pub input: Shape,
    pub filters: usize,
    pub window: Window,
    pub precision: Precision,
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Output => "output",
            Self::InputGradient => "input gradient",
            Self::FilterGradient => "filter gradient",
        })
    }
}

impl fmt::Display for Convolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { samples, input, filters, window: Window { kernel, stride, padding }, precision } =
            self;
        write!(
            f,
            "{samples}x{input} to {filters}, kernel {kernel}, stride {stride}, padding {padding}, {precision}"
        )
    }
}

impl Convolution {
    pub(super) fn graph(&self, dnn: Dnn, pass: Pass) -> Result<Rc<Descriptor>> {
        let Self { samples, input, filters, window, .. } = *self;
        let [x, w, y] = TENSOR_IDS;
        let filter = Shape { height: window.kernel, width: window.kernel, ..input };
        let x = self.tensor(dnn, x, samples, input)?;
        let w = self.tensor(dnn, w, filters, filter)?;
        let y = self.tensor(dnn, y, samples, window.slide(input, filters))?;
        let sliding = Descriptor::new(
            dnn,
            CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
            &[
                (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, AttributeValue::DataType(CUDNN_DATA_FLOAT)),
                (
                    CUDNN_ATTR_CONVOLUTION_CONV_MODE,
                    AttributeValue::ConvolutionMode(CUDNN_CROSS_CORRELATION),
                ),
                (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, AttributeValue::Integers(&[2])),
                (
                    CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS,
                    AttributeValue::Integers(&[window.padding; 2]),
                ),
                (
                    CUDNN_ATTR_CONVOLUTION_POST_PADDINGS,
                    AttributeValue::Integers(&[window.padding; 2]),
                ),
                (CUDNN_ATTR_CONVOLUTION_DILATIONS, AttributeValue::Integers(&[1; 2])),
                (
                    CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES,
                    AttributeValue::Integers(&[window.stride; 2]),
                ),
            ],
        )?;
        let (kind, names) = pass.attributes();
        let operation = Descriptor::new(
            dnn,
            kind,
            &[
                (names[0], AttributeValue::Descriptor(&x)),
                (names[1], AttributeValue::Descriptor(&w)),
                (names[2], AttributeValue::Descriptor(&y)),
                (names[3], AttributeValue::Descriptor(&sliding)),
                (names[4], AttributeValue::Float(1.0)),
                (names[5], AttributeValue::Float(0.0)),
            ],
        )?;
        Descriptor::new(
            dnn,
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATIONGRAPH_OPS, AttributeValue::Descriptor(&operation)),
                (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, AttributeValue::Handle(dnn)),
            ],
        )
    }

    fn tensor(&self, dnn: Dnn, id: usize, count: usize, shape: Shape) -> Result<Rc<Descriptor>> {
        let Shape { height, width, channels } = shape;
        let data_type = match self.precision {
            Precision::F32 | Precision::Tf32 => CUDNN_DATA_FLOAT,
            Precision::Bf16 => CUDNN_DATA_BFLOAT16,
            Precision::F16 => CUDNN_DATA_HALF,
        };
        // The dimensions are always in this order: only the strides say that channels are last.
        let dimensions = [count, channels, height, width];
        let strides = [shape.size(), 1, width * channels, channels];
        Descriptor::new(
            dnn,
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_TENSOR_DATA_TYPE, AttributeValue::DataType(data_type)),
                (CUDNN_ATTR_TENSOR_DIMENSIONS, AttributeValue::Integers(&dimensions)),
                (CUDNN_ATTR_TENSOR_STRIDES, AttributeValue::Integers(&strides)),
                (CUDNN_ATTR_TENSOR_UNIQUE_ID, AttributeValue::Integers(&[id])),
                (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, AttributeValue::Integers(&[ALIGNMENT])),
            ],
        )
    }
}

impl Pass {
    /// The kind of operation, and its names for input, filters, output, sliding, alpha and beta.
    fn attributes(self) -> (c_int, [c_int; 6]) {
        match self {
            Self::Output => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                ],
            ),
            Self::InputGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                ],
            ),
            Self::FilterGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                ],
            ),
        }
    }
}
