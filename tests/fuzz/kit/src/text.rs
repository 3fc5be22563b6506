//! Changes to lines and words.

use std::ops::Range;

use fastrand::Rng;

use crate::mutator::{edge, pick};

/// Tries to clear a terminal, to begin a line of its own, and to leave a quotation and a page's text.
pub const FORGERY: &str = "\u{1b}[2J\u{9b}\u{202e}\\\"'\n!forged<forged>\r";

/// Panics if any of the mutator's hostile text has become more than text in `output`.
#[track_caller]
pub fn expect_inert(output: &str) {
    let steers = |it: char| it.is_control() && it != '\n' || it == '\u{202e}';
    let is_forged = |line: &&str| line.contains(steers) || line.starts_with("!forged");
    let forged = output.split('\n').find(is_forged);
    assert!(forged.is_none(), "text steers the output\n{forged:?}");
}

pub fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}

/// The longest stretch of such bytes around `at`.
fn around(input: &[u8], at: usize, fits: impl Fn(u8) -> bool) -> Range<usize> {
    let before = input[..at].iter().rev().take_while(|it| fits(**it)).count();
    at - before..at + input[at..].iter().take_while(|it| fits(**it)).count()
}

/// Any line, without its end.
pub fn line(input: &[u8], rng: &mut Rng) -> Range<usize> {
    around(input, rng.usize(..=input.len()), |byte| byte != b'\n')
}

fn run_of(input: &[u8], fits: fn(u8) -> bool, rng: &mut Rng) -> Range<usize> {
    let from = rng.usize(..=input.len());
    let at = (from..input.len()).find(|at| fits(input[*at]));
    around(input, at.unwrap_or(from), fits)
}

/// Drops, repeats or moves a line, or takes some from `other`.
pub fn move_lines(input: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    let own = line(input, rng);
    let lines = match rng.u8(..8) {
        0 | 1 => return drop(input.drain(own)),
        2 => input.drain(own).collect(),
        3 => input[own].to_vec(),
        4 => vec![&input[own]; rng.usize(2..12)].join(&b'\n'),
        5 => other[line(other, rng).start..].to_vec(),
        _ => other[line(other, rng)].to_vec(),
    };
    let at = line(input, rng).end;
    input.splice(at..at, [b'\n'].into_iter().chain(lines));
}

fn number(rng: &mut Rng) -> String {
    match rng.u8(..8) {
        0 => "9".repeat(25),
        1 => "-1".into(),
        2..=4 => rng.u8(..4).to_string(),
        _ => edge(rng).to_string(),
    }
}

pub fn change_word(input: &mut Vec<u8>, words: &[String], rng: &mut Rng) {
    let word = run_of(input, is_in_word, rng);
    let (old, new) = match rng.u8(..12) {
        0..=4 => (run_of(input, |it| it.is_ascii_digit(), rng), number(rng)),
        5 | 6 => (word, pick(words, rng).clone()),
        7 => (word, String::new()),
        8 => (word.end..word.end, FORGERY.into()),
        9 => (word.start..word.start, "é".repeat(rng.usize(1..300))),
        _ => {
            let other = &input[run_of(input, is_in_word, rng)];
            (word, String::from_utf8_lossy(other).into())
        }
    };
    input.splice(old, new.bytes());
}
