//! Changes an input in ways that mostly keep its form, so that it gets past the first check.

use std::{collections::BTreeSet, env, fs, io, path::Path};

use fastrand::Rng;

use crate::{binary, json::Fields, text};

/// Where integers of each width end, and the sizes of queues, tables and jobs.
const EDGE_BITS: [u32; 12] = [0, 1, 3, 7, 8, 15, 16, 24, 31, 32, 53, 63];

/// What an input looks like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Little-endian structures.
    Binary,
    /// Lines of text.
    Text,
    /// A JSON value on each line.
    Json,
}

/// Knows the seeds, and the words and values that they hold.
pub struct Mutator {
    form: Form,
    seeds: Vec<Vec<u8>>,
    words: Vec<String>,
    fields: Fields,
}

pub fn pick<'a, T>(items: &'a [T], rng: &mut Rng) -> &'a T {
    &items[rng.usize(..items.len())]
}

/// A number at or beside an edge.
pub fn edge(rng: &mut Rng) -> u64 {
    let power = pick(&EDGE_BITS, rng);
    match rng.u8(..4) {
        0 => u64::MAX - rng.u64(..2),
        1 => 1 << power,
        _ => (1 << power) - 1,
    }
}

impl Mutator {
    pub(crate) fn new(form: Form, seeds: Vec<Vec<u8>>) -> Self {
        let words = seeds
            .iter()
            .flat_map(|seed| seed.split(|it| !text::is_in_word(*it)));
        let words: BTreeSet<_> = words.filter(|word| (3..48).contains(&word.len())).collect();
        let words = words.into_iter().filter(|word| !word[0].is_ascii_digit());
        let words = words.map(|word| String::from_utf8_lossy(word).into());
        Self {
            form,
            words: words.chain([text::FORGERY.into()]).collect(),
            fields: Fields::of(if form == Form::Json { &seeds } else { &[] }),
            seeds,
        }
    }

    pub(crate) fn seed(&self, rng: &mut Rng) -> &[u8] {
        pick::<Vec<u8>>(&self.seeds, rng)
    }

    /// Makes one change.
    pub fn mutate(&self, input: &mut Vec<u8>, rng: &mut Rng) {
        if input.is_empty() {
            return input.extend(self.seed(rng));
        }
        match (self.form, rng.u8(..20)) {
            (Form::Binary, _) | (_, 0) => binary::mutate(input, rng),
            (_, 1..=5) => text::move_lines(input, self.seed(rng), rng),
            (Form::Text, _) | (_, 6) => text::change_word(input, &self.words, rng),
            (Form::Json, _) => self.fields.mutate(input, &self.words, rng),
        }
    }

    /// Writes the seeds and a dictionary for libFuzzer, into the folder that `IBTRACE_FUZZ_DIR` names.
    pub fn lay_out_if_asked(&self) {
        if let Some(folder) = env::var_os("IBTRACE_FUZZ_DIR") {
            (self.lay_out(folder.as_ref())).expect("IBTRACE_FUZZ_DIR can be written");
        }
    }

    fn lay_out(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder.join("corpus"))?;
        for (number, seed) in self.seeds.iter().enumerate() {
            fs::write(folder.join(format!("corpus/seed-{number}")), seed)?;
        }
        let entry = |word: &String| {
            let escaped: String = word.bytes().map(|it| format!("\\x{it:02x}")).collect();
            format!("\"{escaped}\"\n")
        };
        let entries: String = self.words.iter().map(entry).collect();
        fs::write(folder.join("dictionary"), entries)
    }
}
