//! Functions of one file whose probes come and go together.

use ibtrace_ebpf::spec::{Cookie, fold, role};

use crate::{
    capture::{elf::Function, kernel::sys::Sites},
    catalog::Entry,
    trace::Family,
};

/// What sets a group apart from the others of its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    /// The one call that it holds, if that can be removed by itself.
    pub alone: Option<&'static str>,
    /// Whether it is of the C library, which is probed only in processes that use it so.
    pub sockets: bool,
}

impl Kind {
    pub fn of(entry: &Entry) -> Self {
        let signature = &entry.signature;
        let removable = signature.sheddable || signature.fold == fold::UNTIL_SUCCESS;
        Self {
            alone: removable.then(|| signature.name()),
            sockets: entry.family == Family::Sockets,
        }
    }
}

pub struct Group {
    /// The number, in cookies, of its first function. It also names the group.
    pub id: u32,
    pub kind: Kind,
    pub functions: Vec<Function>,
}

/// The sites of a group's two links.
#[derive(Default)]
pub struct Layout {
    pub plain: Sites,
    pub returning: Sites,
}

impl Group {
    pub fn holds(&self, function: u32) -> bool {
        function
            .checked_sub(self.id)
            .is_some_and(|index| (index as usize) < self.functions.len())
    }

    pub fn layout(&self, return_probes: bool, generation: u8) -> Layout {
        let mut layout = Layout::default();
        for (function, number) in self.functions.iter().zip(self.id..) {
            let cookie =
                |role| Cookie::new(number, function.entry.index, role).in_generation(generation);
            let (site, exits) = (function.site_offset(), &function.exits);
            let steps = u8::from(function.site.is_stepped);
            let entry = if return_probes && !function.entry.signature.may_unwind {
                layout.returning.push(site, cookie(role::RETURN).0);
                cookie(role::ENTRY).with_steps(steps).with_return_probe()
            } else if exits.returns.contains(&site) || exits.jumps.contains(&site) {
                cookie(role::ONLY_ENTRY).with_steps(steps)
            } else {
                // Sites are armed in order, so no entry is seen whose exit would not be.
                for (sites, role) in [
                    (&exits.returns, role::RET_SITE),
                    (&exits.jumps, role::TAIL_SITE),
                ] {
                    sites
                        .iter()
                        .for_each(|offset| layout.plain.push(*offset, cookie(role).0));
                }
                // On x86-64 the kernel does not emulate `ret`.
                cookie(role::ENTRY).with_steps(steps + u8::from(cfg!(target_arch = "x86_64")))
            };
            layout.plain.push(site, entry.0);
        }
        layout
    }
}
