//! cuDNN's one kind of object: a bag of typed attributes, which is set and then finalised.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::rc::Rc;

use ddpl_shared::error::Result;

use super::{Cudnn, Dnn};
use crate::gpu::Memory;
use crate::gpu::library::{Handle, call};

const CUDNN_TYPE_HANDLE: c_int = 0;
const CUDNN_TYPE_DATA_TYPE: c_int = 1;
const CUDNN_TYPE_INT64: c_int = 3;
const CUDNN_TYPE_FLOAT: c_int = 4;
const CUDNN_TYPE_VOID_PTR: c_int = 6;
const CUDNN_TYPE_CONVOLUTION_MODE: c_int = 7;
const CUDNN_TYPE_HEUR_MODE: c_int = 8;
const CUDNN_TYPE_KNOB_TYPE: c_int = 9;
const CUDNN_TYPE_NUMERICAL_NOTE: c_int = 11;
const CUDNN_TYPE_BACKEND_DESCRIPTOR: c_int = 15;

/// More than there are kinds of note.
const MAX_NOTES: usize = 32;

pub enum AttributeValue<'a> {
    Handle(Dnn),
    DataType(c_int),
    ConvolutionMode(c_int),
    HeuristicMode(c_int),
    Integers(&'a [usize]),
    Float(f32),
    Pointers(&'a [Memory]),
    Descriptor(&'a Rc<Descriptor>),
}

pub struct Descriptor {
    cudnn: &'static Cudnn,
    pub handle: Handle,
    /// cuDNN does not promise to copy the descriptors that it is given.
    parts: Vec<Rc<Self>>,
}

impl Descriptor {
    fn empty(cudnn: &'static Cudnn, kind: c_int) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cudnn, cudnnBackendCreateDescriptor(kind, &mut handle)) }?;
        Ok(Self { cudnn, handle, parts: Vec::new() })
    }

    pub fn new(dnn: Dnn, kind: c_int, attributes: &[(c_int, AttributeValue)]) -> Result<Rc<Self>> {
        let mut new = Self::empty(dnn.cudnn, kind)?;
        for &(name, ref value) in attributes {
            match *value {
                AttributeValue::Handle(dnn) => new.set(name, CUDNN_TYPE_HANDLE, &[dnn.handle]),
                AttributeValue::DataType(value) => new.set(name, CUDNN_TYPE_DATA_TYPE, &[value]),
                AttributeValue::ConvolutionMode(mode) => {
                    new.set(name, CUDNN_TYPE_CONVOLUTION_MODE, &[mode])
                }
                AttributeValue::HeuristicMode(mode) => new.set(name, CUDNN_TYPE_HEUR_MODE, &[mode]),
                AttributeValue::Integers(values) => {
                    let values: Vec<_> = values.iter().map(|&value| value as i64).collect();
                    new.set(name, CUDNN_TYPE_INT64, &values)
                }
                AttributeValue::Float(value) => new.set(name, CUDNN_TYPE_FLOAT, &[value]),
                AttributeValue::Pointers(memories) => {
                    let pointers: Vec<_> = memories.iter().map(|memory| memory.pointer()).collect();
                    new.set(name, CUDNN_TYPE_VOID_PTR, &pointers)
                }
                AttributeValue::Descriptor(part) => {
                    new.parts.push(Rc::clone(part));
                    new.set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &[part.handle])
                }
            }?;
        }
        // SAFETY: the handle lives as long as `new`.
        unsafe { call!(new.cudnn, cudnnBackendFinalize(new.handle)) }?;
        Ok(Rc::new(new))
    }

    /// `T` must be the C type that `kind` names.
    fn set<T>(&self, name: c_int, kind: c_int, values: &[T]) -> Result<()> {
        let count = values.len() as i64;
        let values = values.as_ptr().cast();
        // SAFETY: every caller is in this file, and pairs the types rightly.
        unsafe {
            call!(self.cudnn, cudnnBackendSetAttribute(self.handle, name, kind, count, values))
        }
    }

    /// Returns how many of `values` were filled. `T` must be the C type that `kind` names.
    fn get<T>(&self, name: c_int, kind: c_int, values: &mut [T]) -> Result<usize> {
        let room = values.len() as i64;
        let mut count = 0;
        let values: *mut c_void = values.as_mut_ptr().cast();
        // SAFETY: as for `set`.
        unsafe {
            call!(
                self.cudnn,
                cudnnBackendGetAttribute(self.handle, name, kind, room, &mut count, values)
            )
        }?;
        Ok(count.clamp(0, room) as usize)
    }

    pub fn integer(&self, name: c_int) -> Result<usize> {
        let mut value = [0_i64];
        self.get(name, CUDNN_TYPE_INT64, &mut value).map(|_| value[0] as usize)
    }

    pub fn knob_type(&self, name: c_int) -> Result<c_int> {
        let mut value = [0];
        self.get(name, CUDNN_TYPE_KNOB_TYPE, &mut value).map(|_| value[0])
    }

    pub fn numerical_notes(&self, name: c_int) -> Result<Vec<c_int>> {
        let mut notes = [0; MAX_NOTES];
        self.get(name, CUDNN_TYPE_NUMERICAL_NOTE, &mut notes).map(|count| notes[..count].into())
    }

    /// Up to `most` descriptors of that kind. cuDNN fills ones that the caller has made.
    pub fn descriptors(
        self: &Rc<Self>,
        name: c_int,
        kind: c_int,
        most: usize,
    ) -> Result<Vec<Rc<Self>>> {
        let made = (0..most).map(|_| Self::empty(self.cudnn, kind)).collect::<Result<Vec<_>>>()?;
        let mut handles: Vec<_> = made.iter().map(|made| made.handle).collect();
        let count = self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut handles)?;
        let filled = made.into_iter().take(count).map(|mut filled| {
            filled.parts.push(Rc::clone(self));
            Rc::new(filled)
        });
        Ok(filled.collect())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: whatever refers to this descriptor holds it, and so is gone.
        let _ = unsafe { call!(self.cudnn, cudnnBackendDestroyDescriptor(self.handle)) };
    }
}
