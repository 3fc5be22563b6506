//! One harness serves a seeded property test and a fuzz target. This is what runs it, and what
//! makes its inputs.

mod binary;
mod json;
mod memory;
mod mutator;
mod text;

use std::{
    collections::BTreeMap,
    env, fs,
    panic::catch_unwind,
    path::{Path, PathBuf},
};

pub use fastrand::Rng;
pub use memory::{Metered, peak_of};
pub use mutator::{Form, Mutator};
pub use text::expect_inert;

/// Properties of one reader, which must hold for any bytes.
pub struct Harness {
    /// That of its fuzz target.
    pub name: &'static str,
    /// Valid inputs, from which all others are made.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Chooses the mutations.
    pub form: Form,
    /// Panics unless the properties hold. Returns whether the reader made anything of the input.
    pub check: fn(&[u8]) -> bool,
    /// The most memory that `check` may take for an input of up to 64 KiB.
    pub mebibytes: usize,
}

impl Harness {
    /// Checks one input.
    pub fn run(&self, input: &[u8]) -> bool {
        let (was_read, bytes) = peak_of(|| (self.check)(input));
        let allowed = (self.mebibytes << 20) * input.len().div_ceil(64 << 10).max(1);
        assert!(bytes <= allowed, "too much memory\n{} MiB", bytes >> 20);
        was_read
    }

    /// What makes its inputs.
    pub fn mutator(&self) -> Mutator {
        Mutator::new(self.form, (self.seeds)())
    }

    /// The property test: so many mutated seeds, chosen by `IBTRACE_SEED`.
    pub fn holds(&self, cases: u64) {
        assert!(memory::is_metered(), "the allocator must be `Metered`");
        let seed = setting("IBTRACE_SEED").unwrap_or(1);
        let cases = cases * setting("IBTRACE_ROUNDS").unwrap_or(1);
        let (mutator, mut rng) = (self.mutator(), Rng::with_seed(seed));
        let (mut read, mut failures) = (0, BTreeMap::new());
        for case in 0..cases {
            let mut input = mutator.seed(&mut rng).to_vec();
            (0..rng.u8(1..=4)).for_each(|_| mutator.mutate(&mut input, &mut rng));
            match catch_unwind(|| self.run(&input)) {
                Ok(was_read) => read += u64::from(was_read),
                Err(panic) => {
                    let fixed = panic.downcast_ref::<&str>().copied();
                    let text = fixed.or(panic.downcast_ref::<String>().map(String::as_str));
                    let message = text.and_then(|text| text.lines().next()).unwrap_or("");
                    (failures.entry(message.to_owned()))
                        .or_insert_with(|| self.keep(&format!("seed-{seed}-{case}"), &input));
                }
            }
        }
        assert!(failures.is_empty(), "an input for each: {failures:#?}");
        assert!(read >= cases / 4, "only {read} of {cases} were read");
    }

    fn keep(&self, name: &str, input: &[u8]) -> PathBuf {
        let folder = source("target/fuzz").join(self.name).join("failures");
        let kept = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), input));
        kept.map_or_else(
            |_| "(it could not be stored)".into(),
            |()| folder.join(name),
        )
    }
}

fn setting(name: &str) -> Option<u64> {
    let number = env::var(name).ok()?.parse();
    Some(number.unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn source(path: &str) -> PathBuf {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(3);
    top.expect("the kit lies three folders down").join(path)
}

/// The files with this ending in a folder of the checkout, in the order of their names.
pub fn files(folder: &str, ending: &str) -> Vec<Vec<u8>> {
    let entries = fs::read_dir(source(folder)).expect("the seeds are in the checkout");
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.to_string_lossy().ends_with(ending));
    paths.sort();
    assert!(!paths.is_empty(), "{folder} has no {ending}");
    let read = |path| fs::read(path).expect("a seed can be read");
    paths.iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[global_allocator]
    static ALLOCATOR: Metered = Metered;

    const SUM: Harness = Harness {
        name: "kit",
        seeds: || vec![br#"{"a":1,"b":2}"#.to_vec()],
        form: Form::Json,
        check: |input| {
            let pair: serde_json::Value = serde_json::from_slice(input).unwrap_or_default();
            let pair = pair["a"].as_u64().zip(pair["b"].as_u64());
            pair.map(|(a, b)| a.strict_add(b)).is_some()
        },
        mebibytes: 1,
    };

    #[test]
    #[should_panic(expected = "overflow")]
    fn an_overflow_is_found() {
        SUM.holds(2000);
    }

    #[test]
    #[should_panic(expected = "too much memory")]
    fn a_large_allocation_is_found() {
        let check = |_: &[u8]| !std::hint::black_box(vec![0_u8; 2 << 20]).is_empty();
        Harness { check, ..SUM }.run(b"");
    }

    #[test]
    #[should_panic(expected = "only 0 of")]
    fn a_harness_that_reaches_nothing_fails() {
        let check = |_: &[u8]| false;
        Harness { check, ..SUM }.holds(8);
    }
}
