//! Tensors to and from Python, through DLPack and with no copy.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::consumer::stream::{self, DlpackStream, StreamArg};
use dlpark::{DlpackFlags, versioned};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use weightplane::{Buffer, Device, Dtype, ErrorKind, Shape, StreamId, Tensor};

use crate::errors::{exception, raise};
use crate::job::Object;

/// Borrows the memory of each value of `tensors`. `dtypes` names the true dtypes of arrays that
/// come as plain integers because NumPy cannot describe them.
pub(crate) fn import(
    tensors: &Bound<'_, PyDict>,
    dtypes: &HashMap<String, String>,
    writable: bool,
) -> PyResult<(Vec<String>, Vec<Tensor>)> {
    let py = tensors.py();
    let named = |(name, value): (Object<'_>, Object<'_>)| {
        let name: String = name
            .extract()
            .map_err(|_| raise(py, ErrorKind::Usage, format!("the name {name:?} is not text")))?;
        let tensor = import_named(&name, &value, dtypes.get(&name), writable)?;
        Ok((name, tensor))
    };
    tensors.iter().map(named).collect()
}

/// As [`import`], for one tensor.
pub(crate) fn import_named(
    name: &str,
    value: &Object<'_>,
    true_dtype: Option<&String>,
    writable: bool,
) -> PyResult<Tensor> {
    import_one(value, true_dtype, writable).map_err(|why| {
        // torch follows the cause with a C++ backtrace.
        let why = why.to_string();
        let cause = why.lines().next().unwrap_or_default();
        raise(value.py(), ErrorKind::Unsupported, format!("cannot use tensor {name:?}: {cause}"))
    })
}

/// Puts our work on the stream that torch says is current. Other owners are asked to order theirs before the
/// default stream.
#[derive(Default)]
struct OwnersStream(Cell<usize>);

// SAFETY: all work on the tensor is queued on the stream that is named or noted here.
unsafe impl DlpackStream for OwnersStream {
    fn as_python_arg(&self, _py: Python<'_>, device: DLDevice) -> PyResult<StreamArg> {
        Ok(if device.device_type == DLDeviceType::CUDA {
            stream::cuda(std::ptr::null_mut())
        } else {
            stream::none()
        })
    }

    unsafe fn wait_for_producer(&self, _device: DLDevice, producer: *mut c_void) -> PyResult<bool> {
        self.0.set(producer as usize);
        Ok(true)
    }
}

/// Where `like`, a torch tensor, is. Without one, results are for NumPy.
pub(crate) fn device_of(like: Option<&Object<'_>>) -> PyResult<Device> {
    like.map_or(Ok(Device::Cpu), |like| Ok(import_named("like", like, None, false)?.device()))
}

fn import_one(
    value: &Object<'_>,
    true_dtype: Option<&String>,
    writable: bool,
) -> Result<Tensor, Box<dyn std::error::Error>> {
    let stream = OwnersStream::default();
    let imported = dlpark::python::from_dlpack(value.as_borrowed(), Some(&stream), None)?;
    if writable && imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED) {
        return Err("it is read-only".into());
    }
    let view = imported.validate()?;
    let DLDataType { code, bits, lanes } = view.dtype();
    let described =
        Dtype::ALL.iter().copied().find(|dtype| (dtype.dlpack_code(), dtype.bits()) == (code.0, bits.into()));
    let dtype = true_dtype.map_or(described, |name| Dtype::from_python_name(name));
    let dtype =
        dtype.filter(|dtype| dtype.bits() == u64::from(bits)).ok_or("weights files have no such dtype")?;
    let device = match view.device().device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Device::Cpu,
        DLDeviceType::CUDA => Device::Cuda {
            index: view.device().device_id.try_into()?,
            // SAFETY: it is the default stream or one of torch's, which are never destroyed.
            stream: unsafe { StreamId::new(stream.0.get()) },
        },
        _ => return Err("it is in neither host nor CUDA memory; move it to one of them".into()),
    };

    let mut shape: Shape = view.shape().iter().map(|&extent| extent as u64).collect();
    let stride = |(&stride, &extent): (&i64, &u64)| u64::try_from(if extent > 1 { stride } else { 0 });
    let strides =
        view.strides().map(|strides| strides.iter().zip(&shape).map(stride).collect::<Result<Shape, _>>());
    let mut strides = strides.transpose().map_err(|_| "it has a negative stride")?;
    if lanes != 1 {
        // torch holds two 4-bit values in each element; files count the values.
        let last = shape.len().checked_sub(1).ok_or("a packed pair needs an axis")?;
        if let Some(strides) = &mut strides {
            if strides[last] > 1 || (strides[last] == 0 && shape[last] > 1) {
                return Err("its packed pairs are not consecutive".into());
            }
            strides.iter_mut().for_each(|stride| *stride *= u64::from(lanes));
            strides[last] = 1;
        }
        shape[last] *= u64::from(lanes);
    }
    let len = Tensor::span(dtype, &shape, strides.as_deref()).ok_or("it does not fill whole bytes")?;
    if view.data_ptr().is_null() && len > 0 {
        return Err("it has no data".into());
    }
    let start = view.data_ptr().cast::<u8>().cast_mut().wrapping_add(view.byte_offset() as usize);
    // SAFETY: DLPack keeps what the shape and strides reach valid until its deleter runs, and the
    // buffer owns that. As with any library that releases the GIL, Python code must leave a tensor
    // alone while a call uses it.
    let buffer = unsafe { Buffer::from_raw(start, len as usize, device, Arc::new(imported.into_deleter())) };
    Ok(Tensor::strided(dtype, &shape, strides.as_deref(), buffer)?)
}

/// Hands over `tensors` as objects of the type and on the device of `like`, a torch tensor, or else as [`Array`]s.
pub(crate) fn export<'py>(
    py: Python<'py>,
    tensors: BTreeMap<String, Tensor>,
    like: Option<&Object<'py>>,
) -> PyResult<Bound<'py, PyDict>> {
    let exchange = |like: &Object<'py>| {
        ExchangeApi::from_object(like.as_borrowed())?
            .ok_or_else(|| raise(py, ErrorKind::Unsupported, "Weightplane needs torch 2.11 or later"))
    };
    let torch = like.map(exchange).transpose()?;
    let (exported, device) = (PyDict::new(py), device_of(like)?);
    for (name, mut tensor) in tensors {
        if tensor.device().gpu() != device.gpu() {
            tensor = py
                .detach(|| weightplane::to_device(&tensor, device))
                .map_err(|error| exception(py, error))?;
        }
        let dtype = tensor.dtype();
        let Some(managed) = describe(tensor, torch.is_some()) else {
            let framework = if torch.is_some() { "torch" } else { "NumPy" };
            let message =
                format!("tensor {name:?} is packed {dtype}, which {framework} cannot hold in that shape");
            return Err(raise(py, ErrorKind::Unsupported, message));
        };
        let value = match &torch {
            Some(torch) => torch.managed_tensor_to_py_object_no_sync(managed, py)?,
            None => Bound::new(
                py,
                Array { capsule: managed.into_pyobject(py)?.unbind(), dtype: dtype.python_name() },
            )?
            .into_any(),
        };
        exported.set_item(name, value)?;
    }
    Ok(exported)
}

/// `None` for values of under a byte, unless torch can hold them in pairs.
fn describe(tensor: Tensor, for_torch: bool) -> Option<versioned::Dlpack> {
    let dtype = tensor.dtype();
    let mut shape: Vec<i64> = tensor.shape().iter().map(|&extent| extent as i64).collect();
    let lanes = match (dtype.bits(), shape.last_mut()) {
        (8.., _) => 1,
        (4, Some(last)) if for_torch && *last % 2 == 0 => {
            *last /= 2;
            2
        }
        _ => return None,
    };
    let code = if for_torch { dtype.dlpack_code() } else { Dtype::U8.dlpack_code() };
    let data = tensor.buffer().as_ptr();
    let on_gpu = |index| DLDevice { device_type: DLDeviceType::CUDA, device_id: index as i32 };
    let device = tensor.device().gpu().map_or(DLDevice::CPU, on_gpu);
    let mut managed = Dynamic::compact(shape).initialize(Box::new(tensor)).ok()?;
    managed.set_data(data.cast()).set_device(device);
    managed.set_dtype(DLDataType { code: DLDataTypeCode(code), bits: dtype.bits() as u8, lanes });
    // SAFETY: the descriptor owns the tensor, which is packed, on that device, and of this size.
    Some(unsafe { managed.finish() })
}

/// For `numpy.from_dlpack`: unsigned integers, to be viewed as `dtype`.
#[pyclass(frozen)]
struct Array {
    capsule: Py<PyAny>,
    #[pyo3(get)]
    dtype: &'static str,
}

#[pymethods]
impl Array {
    #[pyo3(signature = (**_request))]
    fn __dlpack__(&self, py: Python<'_>, _request: Option<&Bound<'_, PyDict>>) -> Py<PyAny> {
        self.capsule.clone_ref(py)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (DLDevice::CPU.device_type.0, 0)
    }
}
