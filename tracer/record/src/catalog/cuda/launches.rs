//! Kernel launches and copies, of which a trainer makes tens of thousands a second.

use super::{STREAM, cu};
use crate::catalog::types::{
    Arg, Layout, PTR, Signature, Tier, Type, U32, U64, field, input, ptr, val,
};

static LAUNCH_CONFIG: Layout = Layout {
    c_name: "CUlaunchConfig",
    fields: &[
        field("gridDimX", 0, U32),
        field("gridDimY", 4, U32),
        field("gridDimZ", 8, U32),
        field("blockDimX", 12, U32),
        field("blockDimY", 16, U32),
        field("blockDimZ", 20, U32),
        field("sharedMemBytes", 24, U32),
        field("hStream", 32, PTR),
    ],
};

const KERNEL: &[Arg] = &[
    ptr("f"),
    val("gridDimX", U32),
    val("gridDimY", U32),
    val("gridDimZ", U32),
    val("blockDimX", U32),
    val("blockDimY", U32),
    val("blockDimZ", U32),
    val("sharedMemBytes", U32),
    STREAM,
];
const BYTES: Arg = val("ByteCount", U64);

/// Any of them blocks when the device's queue is full, or until a copy is done.
const fn launch(symbol: &'static str, args: &'static [Arg]) -> Signature {
    cu(symbol, args).only_with(Tier::Launches).may_unwind()
}

/// The plain names of the directed copies date from 32-bit device pointers, and are not traced.
const fn copy(symbol: &'static str, args: &'static [Arg]) -> Signature {
    launch(symbol, args).versions(2..=2)
}

#[rustfmt::skip]
pub static CALLS: &[Signature] = &[
    launch("cuLaunchKernel", KERNEL).asynchronous(),
    launch("cuLaunchCooperativeKernel", KERNEL).asynchronous(),
    launch("cuLaunchKernelEx", &[input("config", Type::Struct(&LAUNCH_CONFIG)), ptr("f")]).asynchronous(),
    launch("cuLaunchHostFunc", &[STREAM, ptr("fn"), ptr("userData")]).versions(1..=2).asynchronous(),
    launch("cuMemcpy", &[ptr("dst"), ptr("src"), BYTES]),
    launch("cuMemcpyAsync", &[ptr("dst"), ptr("src"), BYTES, STREAM]).asynchronous(),
    launch("cuMemcpyPeer", &[ptr("dstDevice"), ptr("dstContext"), ptr("srcDevice"), ptr("srcContext"), BYTES]),
    launch("cuMemcpyPeerAsync", &[ptr("dstDevice"), ptr("dstContext"), ptr("srcDevice"), ptr("srcContext"), BYTES, STREAM]).asynchronous(),
    copy("cuMemcpyHtoD", &[ptr("dstDevice"), ptr("srcHost"), BYTES]),
    copy("cuMemcpyHtoDAsync", &[ptr("dstDevice"), ptr("srcHost"), BYTES, STREAM]).asynchronous(),
    // These are always traced: they are few, and `tensor.cpu()` waits for collectives in them.
    copy("cuMemcpyDtoH", &[ptr("dstHost"), ptr("srcDevice"), BYTES]).only_with(Tier::Always),
    copy("cuMemcpyDtoHAsync", &[ptr("dstHost"), ptr("srcDevice"), BYTES, STREAM]).only_with(Tier::Always).asynchronous(),
    copy("cuMemcpyDtoD", &[ptr("dstDevice"), ptr("srcDevice"), BYTES]),
    copy("cuMemcpyDtoDAsync", &[ptr("dstDevice"), ptr("srcDevice"), BYTES, STREAM]).asynchronous(),
];
