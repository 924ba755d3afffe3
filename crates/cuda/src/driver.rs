//! The driver, and each GPU's primary context, which is the one that torch uses.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use weightplane_base::Result;

use crate::CudaError;

/// That of the compiler that made the PTX.
const OLDEST_DRIVER: i32 = 12040;
const PTX: &str = concat!(include_str!("../kernels/all.ptx"), "\0");

/// Makes a call of the driver, within the context of `$gpu` if one is given. It is unsafe.
macro_rules! call {
    ($gpu:expr, $function:ident($($argument:expr),*)) => {
        $gpu.within(|| $crate::driver::call!($function($($argument),*)))
    };
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn check(call: &'static str, status: CUresult) -> Result<(), CudaError> {
    status.result().map_err(|error| {
        let cause = error.error_string().map_or(format!("{status:?}"), |text| text.to_string_lossy().into());
        CudaError::Driver { call, cause }
    })
}

/// It lasts as long as the process. Handles are kept as numbers, which any thread may use.
pub(crate) struct Gpu {
    pub(crate) index: u32,
    context: usize,
    module: OnceLock<Result<usize, CudaError>>,
}

type Gpus = Vec<OnceLock<Result<Gpu, CudaError>>>;

fn find_gpus() -> Result<Gpus, CudaError> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is there before it is called, and each call writes one integer.
    unsafe {
        if !sys::is_culib_present() {
            return Err(CudaError::NoDriver);
        }
        call!(cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            return Err(CudaError::OldDriver { found: version });
        }
        let status = sys::cuInit(0);
        if status != CUresult::CUDA_ERROR_NO_DEVICE {
            check("cuInit", status)?;
            call!(cuDeviceGetCount(&mut count))?;
        }
    }
    Ok((0..count).map(|_| OnceLock::new()).collect())
}

impl Gpu {
    pub(crate) fn get(index: u32) -> Result<&'static Self> {
        static GPUS: OnceLock<Result<Gpus, CudaError>> = OnceLock::new();
        let all = GPUS.get_or_init(find_gpus).as_ref().map_err(Clone::clone)?;
        let gpu = all.get(index as usize).ok_or(CudaError::NoDevice { index, count: all.len() })?;
        Ok(gpu.get_or_init(|| Self::open(index)).as_ref().map_err(Clone::clone)?)
    }

    fn open(index: u32) -> Result<Self, CudaError> {
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: the driver is initialised, and each call writes one handle.
        unsafe {
            call!(cuDeviceGet(&mut device, index as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self { index, context: context as usize, module: OnceLock::new() })
    }

    /// Runs `work` in this context, and leaves the thread as it was. Meanwhile the thread does not disturb
    /// a graph that is being captured on another stream.
    pub(crate) fn within(&self, work: impl FnOnce() -> Result<(), CudaError>) -> Result<(), CudaError> {
        let (mut mode, mut popped) = (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, null_mut());
        // SAFETY: the context is never released, and the other arguments are locals.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.context as _))?;
            let result = call!(cuThreadExchangeStreamCaptureMode(&mut mode))
                .and_then(|()| work().and(call!(cuThreadExchangeStreamCaptureMode(&mut mode))));
            result.and(call!(cuCtxPopCurrent_v2(&mut popped)))
        }
    }

    /// The driver compiles the PTX on first use, and caches that on disk.
    pub(crate) fn kernel(&self, name: &CStr) -> Result<sys::CUfunction> {
        let load = || {
            let mut module = null_mut();
            // SAFETY: the text ends in a zero.
            unsafe { call!(self, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
            Ok(module as usize)
        };
        let (module, mut kernel) = (self.module.get_or_init(load).clone()?, null_mut());
        // SAFETY: the module is never unloaded.
        unsafe { call!(self, cuModuleGetFunction(&mut kernel, module as _, name.as_ptr())) }?;
        Ok(kernel)
    }
}
