//! The harness of NCCL's communicators. Its input is NCCL's file, or else its memory, which this
//! process then reads of itself as it would of another.

use std::sync::Arc;

use ibtrace_fuzzkit::{Form, Harness, files};

use super::{
    binary::Binary,
    layout::{Build, Comm, Flags, List, MAX_SUBS, Proxy},
    library::{Library, MAGIC, MAX_COMMUNICATORS},
    process::{self, Reading},
    proxy::{DONE_TO_RANK, MAX_TRANSFERS, NETWORK, UNDER_WAY},
};
use crate::{
    elf::accesses::Argument,
    host::{
        fuzz::{POINTER, file_of, memory_of},
        remote_memory::RemoteMemory,
    },
};

pub const NCCL: Harness = Harness {
    name: "nccl",
    seeds: || {
        let files = files("tests/fuzz/seeds", ".so").into_iter().map(as_nccl);
        files.chain([image(&[]), image(&[])]).collect()
    },
    form: Form::Binary,
    check: |input| match input.starts_with(b"\x7fELF") {
        true => check_file(input),
        false => check_memory(input),
    },
    mebibytes: 64,
};

/// Where the objects lie in the memory, which begins with NCCL's variables.
pub const SLOTS: u64 = 0x20;
pub const COMM: u64 = 0x40;
pub const ABORT_FLAG: u64 = 0xd0;
pub const PROXY: u64 = 0xe0;
pub const CONNECTION: u64 = 0x100;
pub const RESOURCES: u64 = 0x110;
pub const TAIL: u64 = 0x120;
pub const OPERATION: u64 = 0x128;
const SUB_BYTES: u64 = 0xb0;
const SENDER: u64 = 0x1000;

/// NCCL's structures, shrunk.
pub fn build() -> Build {
    let progress = MAX_SUBS * SUB_BYTES;
    let proxy = Proxy {
        active: 8,
        progress,
        subs: progress + 8,
        number: progress + 16,
        state: progress + 24,
        next: progress + 32,
        channel: 8,
        steps: 12,
        peer: 16,
        posted: 32,
        received: 40,
        transmitted: 56,
        done: 64,
        senders: [(SENDER, Some([0, 8, 8]))].into(),
        receivers: vec![SENDER + 1],
        profilers: vec![SENDER + 2],
    };
    let flags = Flags {
        abort: 40,
        destroy: 48,
        init_state: 56,
        finalize: 60,
    };
    Build {
        version: Some(22705),
        list: Some(List {
            slots: 0,
            capacity: 8,
            is_enabled: Some(16),
        }),
        comm: Some(Comm {
            hash: Some(8),
            rank: 16,
            error: 28,
            proxy_state: 32,
            proxy_error: 4,
            flags: Some(flags),
            counts: Some(64),
            end_magic: 104,
            proxy: Some(proxy),
        }),
        ..Build::default()
    }
}

/// Rank 1 of 4, with a send to rank 2 under way; and then these words changed.
pub fn image(changes: &[(u64, u64)]) -> Vec<u8> {
    let layout = build().comm.and_then(|it| it.proxy).unwrap_or_default();
    let pair = |low: u64, high: u64| low | high << 32;
    let words = [
        (0, POINTER | SLOTS),
        (8, 4),
        (16, 1),
        (SLOTS + 8, POINTER | COMM),
        (COMM, MAGIC),
        (COMM + 8, 0xfeed),
        (COMM + 16, pair(1, 4)),
        (COMM + 24, 3),
        (COMM + 32, POINTER | PROXY),
        (COMM + 40, POINTER | ABORT_FLAG),
        (COMM + 64, 7),
        (COMM + 96, 9),
        (COMM + 104, MAGIC),
        (PROXY, 1),
        (PROXY + layout.active, POINTER | OPERATION),
        (CONNECTION, pair(1, NETWORK as u64)),
        (CONNECTION + 8, POINTER | RESOURCES),
        (RESOURCES + 8, POINTER | TAIL),
        (TAIL, 46),
        (OPERATION, POINTER | CONNECTION),
        (OPERATION + layout.channel, pair(5, 24)),
        (OPERATION + layout.peer, 2),
        (OPERATION + layout.posted - 8, 40),
        (OPERATION + layout.posted, 10),
        (OPERATION + layout.transmitted, 4),
        (OPERATION + layout.done, 2),
        (OPERATION + layout.done + DONE_TO_RANK, 1),
        (OPERATION + layout.progress, POINTER | SENDER),
        (OPERATION + layout.subs, 1),
        (OPERATION + layout.number, 30),
        (OPERATION + layout.state, UNDER_WAY as u64),
    ];
    let mut bytes = vec![0; (OPERATION + layout.next + 8) as usize];
    for (at, word) in words.iter().chain(changes) {
        bytes[*at as usize..][..8].copy_from_slice(&word.to_le_bytes());
    }
    bytes
}

pub fn read(build: Build, input: &[u8]) -> Reading {
    let ((memory, bias), pid) = (memory_of(input), std::process::id());
    let library = Library {
        memory: RemoteMemory(pid),
        build: Arc::new(build),
        bias,
        path: "libnccl.so.2".into(),
    };
    let reading = process::read_in(pid, vec![library], &[bias + COMM]);
    drop(memory);
    reading
}

fn check_memory(input: &[u8]) -> bool {
    let Reading { samples, .. } = read(build(), input);
    assert!(samples.len() <= MAX_COMMUNICATORS, "there are too many");
    let has_magic = memchr::memmem::find(input, &MAGIC.to_le_bytes()).is_some();
    assert!(has_magic || samples.is_empty(), "one is made up");
    for state in samples.iter().map(|it| &it.state) {
        assert!(state.rank < state.size, "a rank is out of range");
        let transfers = state.transfers.as_deref().unwrap_or_default();
        assert!(transfers.len() <= MAX_TRANSFERS, "a list has no end");
        let is_sound = transfers
            .iter()
            .all(|it| it.peer < state.size && it.done < it.steps && it.done <= it.transmitted);
        assert!(is_sound, "a transfer cannot be");
    }
    !samples.is_empty()
}

/// Gives a library the section and the function by which NCCL is known.
pub fn as_nccl(mut file: Vec<u8>) -> Vec<u8> {
    for (old, new) in [
        (".eh_frame_hdr", ".nv_fatbin\0"),
        ("verbs_open_device", "ncclCommUserRank\0"),
    ] {
        for at in Vec::from_iter(memchr::memmem::find_iter(&file, old)) {
            file[at..][..new.len()].copy_from_slice(new.as_bytes());
        }
    }
    file
}

fn check_file(input: &[u8]) -> bool {
    let file = file_of(input);
    let names = ["ncclCommUserRank", "ncclCommAbort", "cuInit", "listen"];
    if let Some(binary) = Binary::open(&file, &names) {
        for (name, which) in names
            .into_iter()
            .zip([Argument::First, Argument::Second].repeat(2))
        {
            binary.accesses(name, which).for_each(drop);
        }
    }
    assert!(
        super::hooks::Hooks::of(&file).is_none(),
        "hooks are made up"
    );
    let build = Build::of(&file);
    let is_understood = build.as_ref().is_some_and(|it| it.shortcoming().is_none());
    assert!(!is_understood, "a layout is made up");
    build.is_some()
}
