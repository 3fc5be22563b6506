//! The functions of libcuda, which is opened at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::time::Duration;

use crate::loader::Loaded;

/// A context, stream or event, or an address. The driver checks it, and any thread may use it.
pub type Handle = usize;

pub const STUB_LIBRARY: c_int = 34;
pub const NO_DEVICE: c_int = 100;
pub const NOT_READY: c_int = 600;

/// Why work on a GPU stopped.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// The driver refused a call.
    #[error("{call} failed: {name}; check `nvidia-smi`, or set IBTRACE_CUDA=0 to use host memory")]
    Call {
        /// The function.
        call: &'static str,
        /// Its `CUresult`.
        code: c_int,
        /// The same in words.
        name: String,
    },
    /// A stream made no progress, although it was waiting for no peer.
    #[error(
        "timed out waiting for a stream of GPU {device} after {waited:?}; check `dmesg` for Xid messages"
    )]
    Stuck {
        /// Its ordinal.
        device: c_int,
        /// For how long.
        waited: Duration,
    },
}

macro_rules! driver {
    ($($name:ident $($suffix:literal)? ($($argument:ident: $kind:ty),*);)+) => {
        #[expect(non_snake_case, reason = "these are the driver's names")]
        pub struct Driver {
            error_name: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
            $($name: unsafe extern "C" fn($($kind),*) -> c_int,)+
        }

        #[expect(non_snake_case, reason = "these are the driver's names")]
        impl Driver {
            fn load(file: &CStr) -> Result<Self, String> {
                let library = Loaded::open(file)?;
                // SAFETY: each name, with its suffix, ends in NUL and has the signature that is given here.
                unsafe {
                    Ok(Self {
                        error_name: library.function("cuGetErrorName\0", None)?,
                        $($name: library.function(concat!(stringify!($name), $($suffix,)? "\0"), None)?,)+
                    })
                }
            }

            $(
                /// # Safety
                ///
                /// The arguments meet the driver's terms for this function.
                pub unsafe fn $name(&self, $($argument: $kind),*) -> Result<(), CudaError> {
                    // SAFETY: the caller's promise.
                    self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
                }
            )+
        }
    };
}

driver! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: &mut c_int);
    cuDeviceGet(device: &mut c_int, ordinal: c_int);
    cuDeviceGetPCIBusId(id: *mut c_char, length: c_int, device: c_int);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease "_v2" (device: c_int);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxGetDevice(device: &mut c_int);
    cuStreamCreate(stream: &mut Handle, flags: c_uint);
    cuStreamDestroy "_v2" (stream: Handle);
    cuStreamQuery(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuEventCreate(event: &mut Handle, flags: c_uint);
    cuEventDestroy "_v2" (event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuMemAlloc "_v2" (address: &mut Handle, bytes: usize);
    cuMemFree "_v2" (address: Handle);
    cuMemHostAlloc(address: &mut Handle, bytes: usize, flags: c_uint);
    cuMemFreeHost(address: Handle);
    cuMemcpyHtoD "_v2" (to: Handle, from: *const u8, bytes: usize);
    cuMemcpyDtoH "_v2" (to: *mut u8, from: Handle, bytes: usize);
    cuMemcpyHtoDAsync "_v2" (to: Handle, from: Handle, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync "_v2" (to: Handle, from: Handle, bytes: usize, stream: Handle);
    cuLaunchHostFunc(stream: Handle, function: unsafe extern "C" fn(*mut c_void), data: *mut c_void);
}

impl Driver {
    /// The driver, or why there is none to use.
    pub fn get() -> Result<&'static Self, String> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        if std::env::var_os("IBTRACE_CUDA").is_some_and(|value| value == "0") {
            return Err("IBTRACE_CUDA is 0".into());
        }
        let loaded = DRIVER.get_or_init(|| Self::load(c"libcuda.so.1"));
        loaded.as_ref().map_err(String::clone)
    }

    fn check(&self, call: &'static str, code: c_int) -> Result<(), CudaError> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver stores null, or a C string that lasts.
        let known = unsafe {
            (self.error_name)(code, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        let name = known.unwrap_or_else(|| format!("CUDA error {code}"));
        Err(CudaError::Call { call, code, name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_or_symbol_is_named() {
        let refusal = |file| Driver::load(file).err().unwrap();
        assert!(refusal(c"libcuda-absent.so.1").contains("libcuda-absent.so.1"));
        assert!(refusal(c"libc.so.6").contains("cuGetErrorName"));
    }

    #[test]
    #[ignore = "needs the lab's libcuda"]
    fn the_real_driver_has_every_function() {
        let path = std::env::var("IBTRACE_LAB").unwrap() + "/cuda/libcuda.so.1";
        let driver = Driver::load(&std::ffi::CString::new(path).unwrap()).unwrap();
        for (code, name) in [
            (STUB_LIBRARY, "CUDA_ERROR_STUB_LIBRARY"),
            (NO_DEVICE, "CUDA_ERROR_NO_DEVICE"),
            (NOT_READY, "CUDA_ERROR_NOT_READY"),
        ] {
            let error = driver.check("cuInit", code).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }
}
