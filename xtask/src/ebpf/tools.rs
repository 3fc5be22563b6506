//! What building for BPF needs beyond stable Rust.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{Run, cargo, rustc};
use crate::{cache, paths, progress};

/// The last version that borrows rustc's own LLVM; later ones need one installed.
pub const LINKER_VERSION: &str = "0.10.4";

const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// bpf-linker, installed into the cache unless it is there.
pub fn linker() -> Result<PathBuf> {
    let tools = paths::cache("tools")?;
    let linker = tools.join("bin/bpf-linker");
    let version = Command::new(&linker).arg("--version").read();
    if !version.is_ok_and(|text| text.contains(LINKER_VERSION)) {
        eprintln!(
            "xtask: building bpf-linker {LINKER_VERSION} into {} (a few minutes, once)",
            tools.display()
        );
        cargo("install")
            .args(["--locked", "--force", "bpf-linker"])
            .args(["--version", LINKER_VERSION, "--root"])
            .arg(&tools)
            .env_remove("CARGO_TARGET_DIR")
            .run()?;
    }
    Ok(linker)
}

/// The source of the standard library: `core` is not shipped built for BPF.
pub fn rust_src() -> Result<PathBuf> {
    let own = Path::new(rustc(&["--print", "sysroot"])?.trim()).join(LIBRARY);
    if own.exists() {
        return Ok(own);
    }
    let banner = rustc(&["--version"])?;
    let version = banner.split(' ').nth(1).context("rustc gave no version")?;
    let cached = paths::cache("rust-src")?.join(version);
    if cached.exists() {
        return Ok(cached);
    }
    progress::during(&format!("fetching rust-src {version}"), || {
        let rustup = Command::new("rustup")
            .args(["component", "add", "rust-src"])
            .read();
        if rustup.is_ok() && own.exists() {
            return Ok(own);
        }
        cache::once(&cached, |scratch| {
            Ok(cache::unpack_conda(&format!("rust-src={version}"), scratch)?.join(LIBRARY))
        })
        .context("the probes need rust-src, and `rustup component add rust-src` did not add it")?;
        Ok(cached)
    })
}
