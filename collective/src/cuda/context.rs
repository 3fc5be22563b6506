//! A device and its context: the plan's stage [`Stage::Opening`], and waiting for a stream.

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::driver::{CudaError, Driver, Handle, NO_DEVICE, NOT_READY, STUB_LIBRARY};
use crate::plan::stream::{Stage, Step};

/// How many of this process's host functions have begun, and how many have ended.
pub static BEGUN: AtomicUsize = AtomicUsize::new(0);
pub static ENDED: AtomicUsize = AtomicUsize::new(0);

/// Something on a GPU, or the reason why there is no GPU.
pub type Found<T> = Result<T, String>;

pub struct Context {
    pub driver: &'static Driver,
    pub device: c_int,
    pub handle: Handle,
    is_retained: bool,
}

impl Context {
    /// Opens device `index`, counting round; or else the one that is current, or the first.
    ///
    /// A driver that is there and broken is an error, since it would stop a job too.
    pub fn open(index: Option<u32>) -> Result<Found<Self>, CudaError> {
        let driver = match Driver::get() {
            Ok(driver) => driver,
            Err(why) => return Ok(Err(why)),
        };
        let (mut count, mut device, mut current, mut primary) = (0, 0, 0, 0);
        for step in Stage::Opening.steps() {
            // SAFETY: these calls take numbers, and references to their outputs.
            let result = unsafe {
                match step {
                    Step::Init => driver.cuInit(0),
                    Step::CountDevices => driver.cuDeviceGetCount(&mut count),
                    Step::GetDevice if count <= 0 => {
                        return Ok(Err("the CUDA driver has no device".into()));
                    }
                    Step::GetDevice => {
                        let mut ordinal = (index.unwrap_or(0) % count as u32) as c_int;
                        if index.is_none() {
                            driver.cuCtxGetCurrent(&mut current)?;
                        }
                        if current != 0 {
                            driver.cuCtxGetDevice(&mut ordinal)?;
                        }
                        driver.cuDeviceGet(&mut device, ordinal)
                    }
                    Step::RetainContext => driver.cuDevicePrimaryCtxRetain(&mut primary, device),
                    _ => unreachable!("{step:?} opens no GPU"),
                }
            };
            if let Err(CudaError::Call {
                call,
                code: NO_DEVICE | STUB_LIBRARY,
                name,
            }) = &result
                && step == Step::Init
            {
                return Ok(Err(format!("{call} gave {name}")));
            }
            result?;
        }
        Ok(Ok(Self {
            driver,
            device,
            handle: if current == 0 { primary } else { current },
            is_retained: true,
        }))
    }

    /// Runs `work` with this context current, and leaves the thread as it was.
    pub fn within<T>(&self, work: impl FnOnce() -> Result<T, CudaError>) -> Result<T, CudaError> {
        let mut previous = 0;
        // SAFETY: the argument is a reference.
        unsafe { self.driver.cuCtxGetCurrent(&mut previous)? };
        if previous == self.handle {
            return work();
        }
        // SAFETY: both contexts came from the driver.
        let switch = |context| unsafe { self.driver.cuCtxSetCurrent(context) };
        switch(self.handle)?;
        let result = work();
        let restored = switch(previous);
        result.and_then(|value| restored.map(|()| value))
    }

    /// Waits for a stream of this context, which must be current.
    ///
    /// The clock stands while a collective runs: that has timeouts of its own, which name the peer.
    pub fn wait(&self, stream: Handle, timeout: Duration) -> Result<(), CudaError> {
        let start = Instant::now();
        let (mut quiet_since, mut ended) = (start, ENDED.load(SeqCst));
        loop {
            // SAFETY: the caller's stream lives.
            match unsafe { self.driver.cuStreamQuery(stream) } {
                Err(CudaError::Call {
                    code: NOT_READY, ..
                }) => {}
                result => return result,
            }
            if BEGUN.load(SeqCst) != ended {
                (quiet_since, ended) = (Instant::now(), ENDED.load(SeqCst));
            } else if quiet_since.elapsed() > timeout {
                return Err(CudaError::Stuck {
                    device: self.device,
                    waited: timeout,
                });
            }
            // Overshooting by a fixed share keeps a short wait exact and a long one cheap.
            thread::sleep((start.elapsed() / 100).min(Duration::from_millis(10)));
        }
    }

    pub fn release(&mut self) -> Result<(), CudaError> {
        if !std::mem::take(&mut self.is_retained) {
            return Ok(());
        }
        // SAFETY: it was retained, and this gives that up once.
        unsafe { self.driver.cuDevicePrimaryCtxRelease(self.device) }
    }

    /// Keeps the context for good, since work that never finished may still use it.
    pub fn abandon(&mut self) {
        self.is_retained = false;
    }
}

/// A device's address on the PCI bus, as sysfs writes it.
pub fn pci_address(device: c_int) -> Option<String> {
    let (driver, mut id) = (Driver::get().ok()?, [0_u8; 32]);
    // SAFETY: the buffer has that length.
    unsafe { driver.cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as c_int, device) }
        .ok()?;
    let id = CStr::from_bytes_until_nul(&id).ok()?;
    Some(id.to_str().ok()?.to_ascii_lowercase())
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
