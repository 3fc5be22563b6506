//! The `ibtrace` command.

use std::process::ExitCode;

/// Records are made on some threads and freed on another, which the C library's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    ibtrace::main()
}
