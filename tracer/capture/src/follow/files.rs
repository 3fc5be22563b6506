//! The files that the job maps, each parsed once, with the probe sites that it offers.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, OnceLock, Weak},
};

use anyhow::Result;

use super::{
    group::{Group, Kind},
    reporter::Reporter,
    versions::{driver_version, nccl_version, version_in_name},
};
use crate::{
    Module, Notice, Traced,
    catalog::{Entry, Selection},
    elf::{self, Contents, Function},
    nccl::hooks::Hooks,
    trace::{Family, Time},
};

/// Tells files apart, even one that took a deleted file's inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

pub struct Scanned {
    pub id: FileId,
    pub contents: Contents,
    /// Those that are never removed come first, so that they are the first to be linked.
    pub groups: Vec<Arc<Group>>,
    driver_version: OnceLock<Option<String>>,
    hooks: OnceLock<Option<Arc<Hooks>>>,
}

impl Scanned {
    pub(super) fn hooks(&self, handle: &File) -> Option<Arc<Hooks>> {
        self.contents.nccl_version?;
        let find = || Hooks::of(handle).map(Arc::new);
        self.hooks.get_or_init(find).clone()
    }

    /// Each API that the file defines, with its version if known and the number of probed functions.
    pub fn families(
        &self,
        path: &str,
        handle: &File,
    ) -> impl Iterator<Item = (Family, Option<String>, usize)> {
        [
            Family::Verbs,
            Family::Cuda,
            Family::Nccl,
            Family::CudaRuntime,
        ]
        .into_iter()
        .filter_map(move |family| {
            let of_family = |function: &&Function| function.entry.family == family;
            self.contents.functions.iter().find(of_family)?;
            let version = match family {
                Family::Nccl => self.contents.nccl_version.and_then(nccl_version),
                // The name of a file that holds a copy of the runtime says nothing about that copy.
                Family::CudaRuntime if !path.contains("libcudart") => None,
                Family::Cuda => version_in_name(path).or_else(|| {
                    self.driver_version
                        .get_or_init(|| driver_version(handle))
                        .clone()
                }),
                _ => version_in_name(path),
            };
            let probed = self.groups.iter().flat_map(|group| &group.functions);
            Some((family, version, probed.filter(of_family).count()))
        })
    }
}

pub struct Files {
    pub selection: Selection,
    reporter: Reporter,
    known: HashMap<FileId, Arc<Scanned>>,
    /// A file stays open only while some process maps it.
    handles: HashMap<FileId, Weak<File>>,
    /// Functions that were found through pointers, by file, offset and entry of the catalog.
    pointed_to: HashMap<(FileId, u64, u16), Arc<Group>>,
    function_count: u32,
}

impl Files {
    pub fn new(selection: Selection, reporter: Reporter) -> Self {
        Self {
            selection,
            reporter,
            known: HashMap::new(),
            handles: HashMap::new(),
            pointed_to: HashMap::new(),
            function_count: 0,
        }
    }

    /// Opens the file at `path`, and scans it unless it is known.
    pub fn get(&mut self, path: &Path) -> Result<Option<(Arc<Scanned>, Arc<File>)>> {
        // A mapping may be of a device, which must not be opened.
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return Ok(None);
        }
        let id = FileId {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        };
        let handle = match self.handles.get(&id).and_then(Weak::upgrade) {
            Some(handle) => handle,
            None => Arc::new(File::open(path)?),
        };
        if self.handles.len() == self.handles.capacity() {
            self.handles.retain(|_, handle| handle.strong_count() > 0);
        }
        self.handles.insert(id, Arc::downgrade(&handle));
        if let Some(known) = self.known.get(&id) {
            return Ok(Some((known.clone(), handle)));
        }

        let contents = elf::scan(&handle)?;
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for function in contents
            .functions
            .iter()
            .filter(|function| self.selection.admits(function.entry))
        {
            by_kind
                .entry(Kind::of(function))
                .or_default()
                .push(function.clone());
        }
        let groups = by_kind
            .into_iter()
            .map(|(kind, functions)| self.group(kind, functions))
            .collect();
        let scanned = Arc::new(Scanned {
            id,
            contents,
            groups,
            driver_version: OnceLock::new(),
            hooks: OnceLock::new(),
        });
        self.known.insert(id, scanned.clone());
        Ok(Some((scanned, handle)))
    }

    /// The group for a function without a symbol.
    pub fn pointed_to(
        &mut self,
        module: &Module,
        offset: u64,
        entry: &'static Entry,
    ) -> Option<Arc<Group>> {
        let key = (module.file.id, offset, entry.index);
        if !self.pointed_to.contains_key(&key) {
            let function = elf::function_at(&module.handle, offset, entry)?;
            let group = self.group(Kind::of(&function), vec![function]);
            self.pointed_to.insert(key, group);
        }
        self.pointed_to.get(&key).cloned()
    }

    /// Gives the functions the next numbers, and tells the reader.
    fn group(&mut self, kind: Kind, functions: Vec<Function>) -> Arc<Group> {
        let id = self.function_count;
        self.function_count += functions.len() as u32;
        let traced = functions.iter().map(|function| Traced {
            entry: function.entry,
            symbol: function.symbol.clone(),
        });
        self.reporter
            .tell_at(Time(0), Notice::Functions(traced.collect()));
        Arc::new(Group {
            id,
            kind,

            functions,
        })
    }
}
