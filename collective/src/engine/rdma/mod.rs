//! The verbs transport: the steps of the plan, turned into verbs.

mod adapter;
mod connection;
mod nearest;
pub mod sysfs;
mod transfer;

use std::fmt;

use adapter::Adapter;
pub use connection::{Card, Connection};

use super::made;
use crate::Error;
use crate::ibv::{Context, Cq, Mr, Pd, Qp};
use crate::plan::{STEPS, Settings, Stage, Step};
use crate::verbs::Port;

/// What the connections of a rank share.
pub struct Device {
    settings: Settings,
    adapter: Adapter,
    pd: Option<Pd>,
}

impl Device {
    /// Performs the plan up to the first step that belongs to a connection.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let (mut adapter, mut pd) = (Adapter::default(), None);
        let mut steps = steps_from(STEPS[0]);
        while let Some(step) = steps.next() {
            let mut trial = Ok(());
            match step {
                Step::GetDeviceList => adapter.list_devices(settings)?,
                Step::OpenDevice => trial = adapter.open(settings),
                Step::QueryDevice => trial = adapter.query_device(),
                Step::QueryPort => trial = adapter.find_port(settings),
                Step::QueryGid => adapter.find_gid(settings)?,
                Step::FreeDeviceList => adapter.list = None,
                Step::AllocPd => pd = Some(made(&adapter.context).alloc_pd()?),
                _ => break,
            }
            if let Err(reason) = trial {
                adapter.skip_device(reason)?;
                steps = steps_from(Step::OpenDevice);
            }
        }
        Ok(Self {
            settings: settings.clone(),
            adapter,
            pd,
        })
    }

    pub fn port(&self) -> &Port {
        made(&self.adapter.port)
    }

    /// Why this port was taken.
    pub fn reason(&self) -> &str {
        self.adapter.reason()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.adapter.fmt(f)
    }
}

fn steps_from(first: Step) -> impl Iterator<Item = Step> {
    STEPS.iter().copied().skip_while(move |&step| step != first)
}

/// Performs the closing steps, for whatever exists. It goes on after a failure, and returns the first.
pub fn release(mut device: Device, mut connections: Vec<Connection>) -> Result<(), Error> {
    let mut result = Ok(());
    for step in Stage::Closing.steps() {
        let each = connections.iter_mut();
        result = result.and(match step {
            Step::DestroyQp => destroy(each.filter_map(|c| c.qp.take()), Qp::destroy),
            Step::DeregMr => destroy(each.flat_map(|c| c.regions.drain(..)), Mr::deregister),
            Step::DestroyCq => destroy(each.filter_map(|c| c.cq.take()), Cq::destroy),
            Step::DeallocPd => destroy(device.pd.take(), Pd::dealloc),
            Step::CloseDevice => destroy(device.adapter.context.take(), Context::close),
            _ => Ok(()),
        });
    }
    result
}

fn destroy<T>(
    objects: impl IntoIterator<Item = T>,
    verb: fn(T) -> Result<(), Error>,
) -> Result<(), Error> {
    let results: Vec<_> = objects.into_iter().map(verb).collect();
    results.into_iter().collect()
}
