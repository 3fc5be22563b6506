//! Devices, their ports, and protection domains.

use std::ffi::c_int;
use std::fs;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

use super::abi;
use super::handle::{Handle, Parents, checked, created};
use super::library::Library;
use crate::Error;
use crate::loader::text;
use crate::plan::Step;
use crate::verbs::{Gid, GidEntry, GidKind, GidType, LinkLayer, Mtu, Port};

pub struct DeviceList {
    library: &'static Library,
    raw: NonNull<*mut abi::Device>,
    len: usize,
}

impl DeviceList {
    pub fn get() -> Result<Self, Error> {
        let library = Library::get()?;
        let mut len: c_int = 0;
        // SAFETY: the argument points at an int.
        let raw = unsafe { (library.ibv_get_device_list)(&raw mut len) };
        let raw = created(Step::GetDeviceList, raw).map_err(|error| match error {
            // The kernel has no RDMA subsystem loaded.
            Error::Verb { errno, .. } if errno == libc::ENOSYS => Error::NoDevice,
            other => other,
        })?;
        let len = usize::try_from(len).unwrap_or(0);
        Ok(Self { library, raw, len })
    }

    pub fn device(&self, index: usize) -> Option<Device<'_>> {
        (index < self.len).then(|| Device {
            library: self.library,
            // SAFETY: the list has `len` entries, whose devices live as long as it does.
            raw: unsafe { &*self.raw.add(index).read() },
        })
    }
}

// SAFETY: the list belongs to no thread.
unsafe impl Send for DeviceList {}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and a device that was opened holds its own reference.
        unsafe { (self.library.ibv_free_device_list)(self.raw.as_ptr()) }
    }
}

pub struct Device<'list> {
    library: &'static Library,
    raw: &'list abi::Device,
}

impl Device<'_> {
    pub fn name(&self) -> String {
        // SAFETY: libibverbs ends the name with NUL.
        unsafe { text(self.raw.name.as_ptr()) }
    }

    /// False for iWARP and the like, whose queue pairs cannot be connected by hand.
    pub fn is_infiniband_or_roce(&self) -> bool {
        self.raw.transport_type == abi::IBV_TRANSPORT_IB
    }

    pub fn sysfs(&self) -> PathBuf {
        // SAFETY: libibverbs ends the path with NUL.
        unsafe { text(self.raw.ibdev_path.as_ptr()) }.into()
    }

    pub fn open(&self) -> Result<Context, Error> {
        let (library, sysfs) = (self.library, self.sysfs());
        let device = std::ptr::from_ref(self.raw).cast_mut();
        // SAFETY: the device is from a list that is still alive. The context depends on nothing.
        let handle = unsafe {
            let (raw, close) = ((library.ibv_open_device)(device), library.ibv_close_device);
            Handle::own(library, Step::OpenDevice, raw, close, Vec::new())?
        };
        Ok(Context { handle, sysfs })
    }
}

pub struct Context {
    pub(super) handle: Arc<Handle<abi::Context>>,
    sysfs: PathBuf,
}

impl Context {
    pub fn port_count(&self) -> Result<u8, Error> {
        let query = self.handle.library.ibv_query_device;
        let mut attr = abi::DeviceAttr::default();
        // SAFETY: the context is open, and `attr` has the C struct's size.
        checked(Step::QueryDevice, unsafe {
            query(self.handle.raw(), &raw mut attr)
        })?;
        Ok(attr.phys_port_cnt)
    }

    /// The port, if it is an active InfiniBand or Ethernet one.
    pub fn active_port(&self, number: u8) -> Result<Option<Port>, Error> {
        let query = self.handle.library.ibv_query_port;
        let mut attr = abi::PortAttr::default();
        // SAFETY: the context is open, and `attr` has at least the C struct's size.
        checked(Step::QueryPort, unsafe {
            query(self.handle.raw(), number, &raw mut attr)
        })?;
        let link_layer = match (attr.state, attr.link_layer) {
            (abi::IBV_PORT_ACTIVE, abi::IBV_LINK_LAYER_INFINIBAND) => LinkLayer::InfiniBand,
            (abi::IBV_PORT_ACTIVE, abi::IBV_LINK_LAYER_ETHERNET) => LinkLayer::Ethernet,
            _ => return Ok(None),
        };
        let directory = self.sysfs.join(format!("ports/{number}"));
        // `sgid_index` is one byte, so the slots beyond 255 of a longer table are of no use.
        let slots = (0..=u8::MAX).take_while(|&index| c_int::from(index) < attr.gid_tbl_len);
        Ok(Mtu::from_code(attr.active_mtu).map(|active_mtu| Port {
            number,
            link_layer,
            lid: attr.lid,
            active_mtu,
            grh_required: attr.flags & abi::IBV_QPF_GRH_REQUIRED != 0,
            gids: slots.filter_map(|i| gid_entry(&directory, i)).collect(),
        }))
    }

    pub fn gid(&self, port: u8, index: u8) -> Result<Gid, Error> {
        let query = self.handle.library.ibv_query_gid;
        let mut gid = abi::Gid::default();
        // SAFETY: the context is open, and `gid` has the C union's size.
        let result = unsafe { query(self.handle.raw(), port, index.into(), &raw mut gid) };
        checked(Step::QueryGid, result).map(|()| Gid(gid.raw))
    }

    pub fn alloc_pd(&self) -> Result<Pd, Error> {
        let (library, parents): (_, Parents) = (self.handle.library, vec![self.handle.clone()]);
        // SAFETY: the context is open, and the protection domain depends on it.
        unsafe {
            let raw = (library.ibv_alloc_pd)(self.handle.raw());
            Handle::own(library, Step::AllocPd, raw, library.ibv_dealloc_pd, parents).map(Pd)
        }
    }

    pub fn close(self) -> Result<(), Error> {
        self.handle.destroy(Step::CloseDevice)
    }
}

/// One slot of a GID table, unless it is empty or hidden from this network namespace.
///
/// sysfs gives the type with every version of libibverbs, and keeps the scan out of the trace.
pub fn gid_entry(port: &Path, index: u8) -> Option<GidEntry> {
    let read = |table: &str| fs::read_to_string(port.join(format!("{table}/{index}"))).ok();
    let gid: Gid = read("gids")?.parse().ok()?;
    (gid.kind() != GidKind::Empty).then(|| GidEntry {
        index,
        gid,
        gid_type: read("gid_attrs/types").and_then(|name| match name.trim() {
            "IB/RoCE v1" => Some(GidType::Ib),
            "RoCE v2" => Some(GidType::RoceV2),
            _ => None,
        }),
    })
}

pub struct Pd(pub(super) Arc<Handle<abi::Pd>>);

impl Pd {
    pub fn dealloc(self) -> Result<(), Error> {
        self.0.destroy(Step::DeallocPd)
    }
}
