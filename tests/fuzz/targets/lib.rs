//! Makes a libFuzzer program of a harness. docs/testing.md says how they are run.

/// The whole program for the `Harness` at this path.
#[macro_export]
macro_rules! target {
    ($harness:path) => {
        #[global_allocator]
        static ALLOCATOR: ibtrace_fuzzkit::Metered = ibtrace_fuzzkit::Metered;
        static MUTATOR: std::sync::LazyLock<ibtrace_fuzzkit::Mutator> =
            std::sync::LazyLock::new(|| $harness.mutator());

        libfuzzer_sys::fuzz_target!(init: MUTATOR.lay_out_if_asked(), |input: &[u8]| {
            $harness.run(input);
        });

        // libFuzzer's own mutations know what the code has compared, and ours know the format.
        libfuzzer_sys::fuzz_mutator!(|room: &mut [u8], size: usize, most: usize, seed: u32| {
            if seed % 4 == 0 {
                return libfuzzer_sys::fuzzer_mutate(room, size, most);
            }
            let mut input = room[..size].to_vec();
            MUTATOR.mutate(&mut input, &mut ibtrace_fuzzkit::Rng::with_seed(seed.into()));
            input.truncate(most);
            room[..input.len()].copy_from_slice(&input);
            input.len()
        });

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            Err("this was built without libFuzzer; run `cargo xtask fuzz`")
        }
    };
}
