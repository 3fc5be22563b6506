//! Chooses where a function's entry is probed.
//!
//! The kernel emulates a few instructions and single-steps the rest, which takes a second trap and,
//! in a virtual machine, several times as long. So the probe goes on the first emulated instruction,
//! if it sees there just what it would at the symbol.

use super::{code::Code, exits::Exits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// From the symbol.
    pub distance: u64,
    pub is_stepped: bool,
}

/// The site for the function at `address`, which is `offset` in the file. `size` is 0 if unknown.
pub fn choose(code: &Code, address: u64, offset: u64, size: u64, exits: &Exits) -> Site {
    let later = |distance: &u64| {
        let is_inside = match size {
            0 => code
                .next_function(address)
                .is_some_and(|next| *distance < next.wrapping_sub(address)),
            size => *distance < size,
        };
        // A jump into the opening would pass the probe a second time in one call.
        let opening = offset.saturating_add(1)..=offset.saturating_add(*distance);
        is_inside && exits.has_all_targets() && exits.targets.range(opening).next().is_none()
    };
    let distance = code
        .machine
        .first_emulated(code, address)
        .filter(|distance| *distance == 0 || later(distance));
    Site {
        distance: distance.unwrap_or(0),
        is_stepped: distance.is_none(),
    }
}
