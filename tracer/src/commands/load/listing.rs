//! Which files a command's paths stand for.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::outfile::{UNFINISHED, identity};

/// Source code and notes quote error messages without being logs.
const NOT_LOGS: &[&str] = &[
    "c", "cc", "cpp", "cu", "h", "html", "ipynb", "md", "py", "rs", "rst", "sbatch", "sh", "yaml",
    "yml",
];
/// Enough for torchrun's `--log-dir`, which has RUN/attempt_N/RANK/stderr.log.
const MAX_DEPTH: usize = 4;

#[derive(Default)]
pub struct Listing {
    /// Each once: a file named by itself and through its folder would make each rank its own rival.
    pub files: Vec<PathBuf>,
    /// Each folder, with the places of its files in `files`.
    pub folders: Vec<(PathBuf, Vec<usize>)>,
    /// What the folders hold of source code.
    pub sources: Vec<PathBuf>,
}

impl Listing {
    pub fn of(paths: &[PathBuf]) -> Result<Self> {
        let (mut listing, mut places) = (Self::default(), HashMap::new());
        let mut place = |file: PathBuf| {
            *places
                .entry(identity(&file).ok_or_else(|| file.clone()))
                .or_insert_with(|| {
                    listing.files.push(file);
                    listing.files.len() - 1
                })
        };
        for path in paths {
            if !path.is_dir() {
                place(path.clone());
                continue;
            }
            let is_source = |file: &PathBuf| {
                let ending = file.extension();
                ending.is_some_and(|ending| NOT_LOGS.iter().any(|known| ending == *known))
            };
            let (sources, others): (Vec<_>, _) =
                files(path, MAX_DEPTH)?.into_iter().partition(is_source);
            listing.sources.extend(sources);
            listing
                .folders
                .push((path.clone(), others.into_iter().map(&mut place).collect()));
        }
        Ok(listing)
    }
}

/// The files in a folder, or if it has none, those in its folders.
fn files(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let mut entries = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    // Such a file repeats the one that it is to replace.
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with(UNFINISHED));
    entries.sort_by_cached_key(fs::DirEntry::file_name);
    let entries = entries.iter().map(fs::DirEntry::path);
    let (mut found, others): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.is_file());
    if found.is_empty() && depth > 0 {
        for inner in others
            .iter()
            .filter(|entry| entry.is_dir() && !entry.is_symlink())
        {
            found.extend(files(inner, depth - 1)?);
        }
    }
    Ok(found)
}
