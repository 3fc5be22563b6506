use std::{
    env,
    fs::File,
    path::Path,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    Watched,
    fuzz::{self, ABORT_FLAG, COMM, CONNECTION, OPERATION, PROXY, RESOURCES, SLOTS, TAIL, image},
    layout::{Build, Proxy},
    library::{Sample, steady},
    proxy::DONE_TO_RANK,
};
use crate::host::fuzz::{POINTER, file_of};

fn proxy() -> Proxy {
    fuzz::build().comm.unwrap().proxy.unwrap()
}

/// The communicator, or null, and the gaps.
fn read_as(build: Build, changes: &[(u64, u64)]) -> (Value, String) {
    let reading = fuzz::read(build, &image(changes));
    let state = reading.samples.first().map(|it| &it.state);
    (json!(state), reading.gaps.concat())
}

fn state(changes: &[(u64, u64)]) -> Value {
    let (state, gaps) = read_as(fuzz::build(), changes);
    assert_eq!(gaps, "");
    state
}

#[test]
fn each_field_is_read() {
    let state = state(&[]);
    let fields = ["id", "rank", "size", "device", "phase", "error"].map(|it| &state[it]);
    assert_eq!(json!(fields), json!(["0xfeed", 1, 4, 3, "running", null]));
    assert_eq!(
        state["launched"],
        json!({"ncclBroadcast": 7, "ncclReduce": 0, "ncclAllGather": 0, "ncclReduceScatter": 0, "ncclAllReduce": 9})
    );
    assert_eq!(
        state["transfers"],
        json!([{"peer": 2, "channel": 5, "is_send": true, "is_collective": true, "operation": 15, "base": 40,
            "steps": 24, "posted": 10, "filled": 6, "received": 0, "transmitted": 4, "done": 2}])
    );
}

#[test]
fn errors_and_phases() {
    for (change, field, expected) in [
        ((COMM + 24, 2 << 32), "error", json!("ncclSystemError")),
        ((PROXY, 1 | 6 << 32), "error", json!("ncclRemoteError")),
        ((COMM + 24, 7 << 32), "error", json!(null)),
        ((COMM + 56, 7), "phase", json!("initializing")),
        ((COMM + 48, 1), "phase", json!("closing")),
        ((COMM + 56, 1 << 32), "phase", json!("closing")),
        ((ABORT_FLAG, 1), "phase", json!("aborted")),
        ((COMM + 8, 0), "id", json!(null)),
    ] {
        assert_eq!(state(&[change])[field], expected, "{change:?}");
    }
}

#[test]
fn what_fails_a_check_is_a_gap() {
    for (change, words) in [
        ((COMM, 0), "not laid out"),
        ((COMM + 104, 0), "not laid out"),
        ((COMM + 16, 4 | 4 << 32), "not laid out"),
        ((SLOTS + 8, 8), "not laid out"),
    ] {
        let (state, gaps) = read_as(fuzz::build(), &[change]);
        assert!(state.is_null() && gaps.contains(words), "{state} {gaps}");
    }
    let unknown = Build {
        comm: None,
        ..fuzz::build()
    };
    let (state, gaps) = read_as(unknown, &[]);
    assert!(state.is_null() && gaps.contains("not understood"), "{gaps}");
}

#[test]
fn without_the_list_only_known_handles_are_read() {
    for (changes, words) in [
        ([(0, 0), (16, 0)], "NCCL_RAS_ENABLE=0"),
        ([(0, 8), (16, 1)], "list is damaged"),
        ([(8, 1 << 30), (16, 1)], "list is damaged"),
    ] {
        let (state, gaps) = read_as(fuzz::build(), &changes);
        assert!(state["rank"] == 1 && gaps.contains(words), "{gaps}");
    }
    assert!(state(&[(0, 0)]).is_null());
}

#[test]
fn transfers_that_do_not_bear_out_the_layout_are_unknown() {
    let layout = proxy();
    for change in [
        // It serves several communicators.
        (PROXY, 2),
        (CONNECTION, 1),
        (OPERATION + layout.next, POINTER | OPERATION),
        (OPERATION + layout.progress, 0),
        (OPERATION + layout.subs, 65),
        (OPERATION + layout.peer, 4),
        (OPERATION + layout.done, 5),
        (OPERATION + layout.done + DONE_TO_RANK, 0),
    ] {
        let state = state(&[change]);
        assert!(
            state["rank"] == 1 && state["transfers"].is_null(),
            "{change:?}"
        );
    }
    for change in [(TAIL, 1000), (RESOURCES + 8, 0)] {
        let transfer = &state(&[change])["transfers"][0];
        assert!(transfer["done"] == 2 && transfer["filled"].is_null());
    }
    let not_begun = state(&[(OPERATION + layout.state, 1)]);
    assert_eq!(not_begun["transfers"], json!([]));
}

#[test]
fn a_communicator_that_comes_or_goes_is_motion_of_all() {
    let one = fuzz::read(fuzz::build(), &image(&[])).samples.remove(0);
    let (mut watched, begin) = (Watched::default(), Instant::now());
    let unchanged = [(0, 1), (1, 1), (2, 2), (3, 2), (4, 1)].map(|(second, count)| {
        let samples = (0..count).map(|address| Sample {
            address,
            ..one.clone()
        });
        let time = begin + Duration::from_secs(second);
        watched.compare(samples.collect(), time, time);
        watched.last[&0].unchanged.map(|it| it.as_secs())
    });
    assert_eq!(unchanged, [None, Some(1), Some(0), Some(1), Some(0)]);
}

#[test]
fn a_value_must_be_read_twice() {
    let mut values = [1, 2, 2].into_iter();
    assert_eq!(steady(|| values.next()), Some(Some(2)));
    let mut values = 0..;
    assert_eq!(steady(|| values.next()), None);
}

#[test]
fn other_code_under_the_same_names_is_not_understood() {
    for seed in ibtrace_fuzzkit::files("tests/fuzz/seeds", ".so") {
        assert_eq!(Build::of(&file_of(&seed)), None);
        let build = Build::of(&file_of(&fuzz::as_nccl(seed))).unwrap();
        assert!(build.comm.is_none() && build.shortcoming().is_some());
    }
}

fn real_file(version: &str) -> File {
    let lab = env::var_os("IBTRACE_LAB").unwrap();
    File::open(Path::new(&lab).join(format!("nccl/{version}/libnccl.so.2"))).unwrap()
}

fn real(version: &str) -> Build {
    Build::of(&real_file(version)).unwrap()
}

/// From the disassembly: the call that a sender makes once for each step, and not the one in its loop.
#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs the lab's NCCL"]
fn the_hooks_of_real_builds() {
    for (version, sent) in [("2.27.5", 0xc_73b2), ("2.32.7", 0x1a_243c)] {
        let sites = super::hooks::Hooks::of(&real_file(version)).unwrap().sites;
        assert_eq!((sites.len(), sites[0].0), (3, sent));
    }
    assert!(super::hooks::Hooks::of(&real_file("2.23.4")).is_none());
}

/// The expected offsets are from the disassembly.
#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs the lab's NCCL"]
fn the_offsets_of_real_builds() {
    for (version, rank, end_magic, counts) in [
        ("2.23.4", 0x3c4a8, 0x3dcd8, None),
        ("2.27.5", 0x10_44b8, 0x10_7bf8, Some(0x10_6550)),
        ("2.32.7", 0x12_0f28, 0x12_5950, Some(0x12_4298)),
    ] {
        let comm = real(version).comm.unwrap();
        assert_eq!(
            (comm.rank, comm.end_magic, comm.counts),
            (rank, end_magic, counts)
        );
        let has_tails = comm
            .proxy
            .is_some_and(|it| it.senders.values().all(Option::is_some));
        assert_eq!(has_tails, counts.is_some(), "{version}");
    }
    // These have no magic numbers.
    for version in ["2.18.1", "2.20.5"] {
        let build = real(version);
        assert!(build.comm.is_none() && build.shortcoming().unwrap().contains("2.24"));
    }
}
