//! The functions of libibverbs, which is opened at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use super::abi;
use crate::Error;
use crate::loader::Loaded;

/// Each classic verb is also exported as `IBVERBS_1.0`, a shim with other struct layouts.
const VERSION: &CStr = c"IBVERBS_1.1";

macro_rules! verbs {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Library {
            fn load(file: &CStr) -> Result<Self, String> {
                let library = Loaded::open(file)?;
                // SAFETY: each name ends in NUL, and the version fixes its signature to this one.
                unsafe {
                    Ok(Self {
                        $($name: library.function(concat!(stringify!($name), "\0"), Some(VERSION))?,)+
                    })
                }
            }
        }
    };
}

verbs! {
    ibv_get_device_list(*mut c_int) -> *mut *mut abi::Device;
    ibv_free_device_list(*mut *mut abi::Device);
    ibv_open_device(*mut abi::Device) -> *mut abi::Context;
    ibv_close_device(*mut abi::Context) -> c_int;
    ibv_query_device(*mut abi::Context, *mut abi::DeviceAttr) -> c_int;
    ibv_query_port(*mut abi::Context, u8, *mut abi::PortAttr) -> c_int;
    ibv_query_gid(*mut abi::Context, u8, c_int, *mut abi::Gid) -> c_int;
    ibv_alloc_pd(*mut abi::Context) -> *mut abi::Pd;
    ibv_dealloc_pd(*mut abi::Pd) -> c_int;
    ibv_create_cq(*mut abi::Context, c_int, *mut c_void, *mut c_void, c_int) -> *mut abi::Cq;
    ibv_destroy_cq(*mut abi::Cq) -> c_int;
    ibv_reg_mr(*mut abi::Pd, *mut c_void, usize, u32) -> *mut abi::Mr;
    ibv_dereg_mr(*mut abi::Mr) -> c_int;
    ibv_create_qp(*mut abi::Pd, *mut abi::QpInitAttr) -> *mut abi::Qp;
    ibv_modify_qp(*mut abi::Qp, *mut abi::QpAttr, u32) -> c_int;
    ibv_destroy_qp(*mut abi::Qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

impl Library {
    pub fn get() -> Result<&'static Self, Error> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let loaded = LIBRARY.get_or_init(|| Self::load(c"libibverbs.so.1"));
        loaded.as_ref().map_err(|why| Error::Library(why.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_or_symbol_is_named() {
        let refusal = |file| Library::load(file).err().unwrap();
        assert!(refusal(c"libibverbs-absent.so.1").contains("libibverbs-absent.so.1"));
        assert!(refusal(c"libc.so.6").contains("ibv_get_device_list"));
    }
}
