//! Changes to bytes, which leave every other byte at its offset.

use fastrand::Rng;

use crate::mutator::{edge, pick};

/// Mostly one that holds something, since structures are largely padding.
fn place(input: &[u8], width: usize, rng: &mut Rng) -> usize {
    let tries = if rng.u8(..4) == 0 { 1 } else { 64 };
    let places = std::iter::repeat_with(|| rng.usize(..input.len()));
    let mut places = places.take(tries).enumerate();
    let found = places.find(|(turn, at)| input[*at] != 0 || turn + 1 == tries);
    found.map_or(0, |(_, at)| at / width * width)
}

fn number(input: &[u8], at: usize, width: usize) -> u64 {
    let bytes = input[at..].iter().take(width).rev();
    bytes.fold(0, |number, byte| number << 8 | u64::from(*byte))
}

pub fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    let width = *pick(&[1, 1, 2, 4, 8, 8], rng);
    let at = place(input, width, rng);
    let old = number(input, at, width);
    let new = match rng.u8(..32) {
        0 => return input.truncate(at),
        1..=12 => edge(rng),
        13..=16 => rng.u64(..),
        17..=20 => old ^ 1 << rng.usize(..8 * width),
        21..=25 => old.wrapping_add_signed(rng.i64(-16..=16)),
        // An offset or a pointer from elsewhere makes an overlap or a loop.
        _ => number(input, place(input, width, rng), width),
    };
    let bytes = input[at..].iter_mut().take(width);
    bytes.zip(new.to_le_bytes()).for_each(|(to, new)| *to = new);
}
