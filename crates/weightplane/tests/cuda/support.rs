use std::ffi::{CStr, CString, c_void};
use std::fmt::Debug;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;
use weightplane::{Buffer, Device, Dtype, StreamId, Tensor};
use weightplane_cuda::{self as cuda, Stream};

/// The simulator's library, unless there is a real driver.
static SIMULATOR: LazyLock<Option<usize>> = LazyLock::new(|| {
    // SAFETY: this only looks for a library.
    if unsafe { sys::is_culib_present() } {
        return None;
    }
    eprintln!("there is no GPU, so these tests run on a simulated driver");
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (build, library) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/simulator/build"),
        folder.path().join("libcuda.so"),
    );
    assert!(Command::new(build).arg(&library).status().unwrap().success(), "the simulator needs g++");
    let path = CString::new(library.into_os_string().into_encoded_bytes()).unwrap();
    // SAFETY: the library is ours. Once it is loaded, it is found by its name.
    Some(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) } as usize)
});

/// Calls a function of the simulator, and says whether there is one.
fn simulator<T>(name: &CStr, argument: T) -> bool {
    // SAFETY: each function that is named takes one argument of the type given.
    SIMULATOR
        .inspect(|&library| unsafe {
            let function = libc::dlsym(library as _, name.as_ptr());
            std::mem::transmute::<*mut c_void, extern "C" fn(T)>(function)(argument);
        })
        .is_some()
}

/// The bytes that have crossed the link, and the times that the host has waited, if the GPU is simulated.
pub(crate) fn counts() -> Option<[u64; 2]> {
    let mut counts = [0; 2];
    simulator(c"simulator_counts", counts.as_mut_ptr()).then_some(counts)
}

/// Makes streams created from now on run at once, where they would otherwise run as late as they may.
pub(crate) fn run_ahead(is_on: bool) {
    simulator(c"simulator_run_ahead", is_on);
}

/// Lets this thread call the driver itself.
pub(crate) fn enter_context() {
    let mut context = null_mut();
    LazyLock::force(&SIMULATOR);
    Stream::of(Device::cuda(0)).unwrap();
    // SAFETY: the driver is initialised, and the context is never destroyed.
    unsafe {
        sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
    }
}

/// A GPU with a stream of the caller's own, for one test at a time.
pub(crate) fn gpu() -> (Device, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let (turn, mut stream) = (TURN.lock().unwrap_or_else(PoisonError::into_inner), null_mut());
    run_ahead(false);
    enter_context();
    // SAFETY: the stream is never destroyed.
    unsafe {
        sys::cuStreamCreate(&mut stream, 1).result().unwrap();
        (Device::Cuda { index: 0, stream: StreamId::new(stream as usize) }, turn)
    }
}

pub(crate) fn raw_stream(device: Device) -> sys::CUstream {
    if let Device::Cuda { stream, .. } = device { stream.handle() as _ } else { null_mut() }
}

pub(crate) fn same_on_both<T: PartialEq + Debug>(body: impl Fn(Device) -> T) {
    let (device, _turn) = gpu();
    assert!(body(Device::Cpu) == body(device), "the GPU's result is not the host's");
}

pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state.to_le_bytes()
    };
    let mut bytes = (0..len.div_ceil(8)).map(|_| next()).collect::<Vec<_>>().into_flattened();
    bytes.truncate(len);
    bytes
}

/// Queues a copy between buffers of one device and size, as a kernel of the caller's would be.
pub(crate) fn queue_copy(from: &Buffer, to: &Buffer) {
    assert_eq!(from.len(), to.len());
    // SAFETY: the tests keep both until something has waited for the stream.
    unsafe {
        match to.device() {
            _ if to.is_empty() => {}
            Device::Cpu => to.as_ptr().copy_from(from.as_ptr(), to.len()),
            device => {
                sys::cuMemcpyAsync(to.as_ptr() as u64, from.as_ptr() as u64, to.len(), raw_stream(device))
                    .result()
                    .unwrap()
            }
        }
    }
}

/// How a tensor lies in its memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lie {
    Packed,
    /// One element into its allocation.
    Shifted,
    Pitched,
    Transposed,
}

pub(crate) const LIES: [Lie; 4] = [Lie::Packed, Lie::Shifted, Lie::Pitched, Lie::Transposed];

/// A matrix of `values` on `device`. On a GPU, the work that writes it is still queued.
pub(crate) fn matrix(
    dtype: Dtype,
    [rows, columns]: [u64; 2],
    lie: Lie,
    values: &[u8],
    device: Device,
) -> Tensor {
    let (strides, skip) = match lie {
        Lie::Packed => ([columns, 1], 0),
        Lie::Shifted => ([columns, 1], dtype.bits() as usize / 8),
        Lie::Pitched => ([columns + 3, 1], 0),
        Lie::Transposed => ([1, rows], 0),
    };
    let len = Tensor::span(dtype, &[rows, columns], Some(&strides)).unwrap() as usize;
    let new = || {
        let whole = cuda::allocate((skip + len) as u64, device).unwrap();
        let buffer = whole.share(std::iter::once(skip..skip + len)).next().unwrap();
        Tensor::strided(dtype, &[rows, columns], Some(&strides), buffer).unwrap()
    };
    let (mut ready, late) = (new(), new());
    cuda::write_back(&Tensor::new(dtype, &[rows, columns], values.to_vec()).unwrap(), &mut ready).unwrap();
    queue_copy(ready.buffer(), late.buffer());
    // Freeing it would wait for the copy.
    std::mem::forget(ready);
    late
}

pub(crate) fn values(tensor: &Tensor) -> Vec<u8> {
    cuda::packed_bytes(tensor).unwrap().into()
}
