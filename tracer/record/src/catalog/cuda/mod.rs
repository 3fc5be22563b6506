//! The CUDA driver API: what sets up and orders a collective's work.

pub mod launches;
pub mod names;
pub mod runtime;

use ibtrace_ebpf::spec::fold;
use names::*;

use super::{
    meaning::{DEINITIALIZED, NOT_READY, Object::*},
    types::{
        Arg, HEX32, INT, Layout, PTR, Returns, Signature, Type, U32, U64, call, field, input,
        on_stack, output, ptr, val,
    },
};

static LOCATION: Layout = Layout {
    c_name: "CUmemLocation",
    fields: &[field("type", 0, LOCATION_TYPE), field("id", 4, INT)],
};

static ALLOCATION_PROP: Layout = Layout {
    c_name: "CUmemAllocationProp",
    fields: &[
        field("type", 0, U32),
        field("requestedHandleTypes", 4, HANDLE_TYPES),
        field("location", 8, Type::Struct(&LOCATION)),
    ],
};

static ACCESS_DESC: Layout = Layout {
    c_name: "CUmemAccessDesc",
    fields: &[
        field("location", 0, Type::Struct(&LOCATION)),
        field("flags", 8, PROTECTION),
    ],
};

static MULTICAST_PROP: Layout = Layout {
    c_name: "CUmulticastObjectProp",
    fields: &[
        field("numDevices", 0, U32),
        field("size", 8, U64),
        field("handleTypes", 16, HANDLE_TYPES),
    ],
};

const IPC_HANDLE: Type = Type::Opaque(64);

const DEV: Arg = val("dev", INT);
const STREAM: Arg = ptr("hStream");
const EVENT: Arg = ptr("hEvent");
const GRAPH: Arg = ptr("hGraph");
const EXECUTABLE: Arg = ptr("hGraphExec");
const NEW_EXECUTABLE: Arg = output("phGraphExec", PTR);
const NEW_CONTEXT: Arg = output("pctx", PTR);
const NEW_MEMORY: Arg = output("dptr", PTR);
const BYTES: Arg = val("bytesize", U64);
const SIZE: Arg = val("size", U64);
const MODE: Arg = val("mode", CAPTURE_MODE);
const STATUS: Arg = output("captureStatus_out", CAPTURE_STATUS);
const CAPTURE_ID: Arg = output("id_out", U64);
const PROP: Arg = input("prop", Type::Struct(&ALLOCATION_PROP));
const MULTICAST: Arg = ptr("mcHandle");
const MC_OFFSET: Arg = val("mcOffset", U64);
// The header spells this name in both ways.
const FLAGS: Arg = val("flags", U32);
const FLAGS_UPPER: Arg = val("Flags", U32);
const WIDE_FLAGS: Arg = val("flags", U64);

const fn cu(symbol: &'static str, args: &'static [Arg]) -> Signature {
    call(symbol, Returns::Cuda, args).routine(&[(4, DEINITIALIZED), (600, NOT_READY)])
}

#[rustfmt::skip]
pub static CALLS: &[Signature] = &[
    cu("cuInit", &[FLAGS_UPPER]).may_unwind().first(),
    cu("cuDriverGetVersion", &[output("driverVersion", INT)]),
    cu("cuDeviceGet", &[output("device", INT), val("ordinal", INT)]).sheddable(),
    cu("cuDeviceGetCount", &[output("count", INT)]).sheddable(),
    // NCCL asks this for each communicator. An id has 12 characters.
    cu("cuDeviceGetPCIBusId", &[output("pciBusId", Type::Text(13)), val("len", INT), DEV]).sheddable(),

    cu("cuDevicePrimaryCtxRetain", &[NEW_CONTEXT, DEV]).may_unwind(),
    cu("cuDevicePrimaryCtxRelease", &[DEV]).versions(1..=2).may_unwind(),
    cu("cuDevicePrimaryCtxReset", &[DEV]).versions(1..=2).may_unwind(),
    cu("cuCtxCreate", &[NEW_CONTEXT, FLAGS, DEV]).versions(1..=2).may_unwind().creates(Context, "pctx"),
    cu("cuCtxCreate", &[NEW_CONTEXT, ptr("paramsArray"), val("numParams", INT), FLAGS, DEV]).versions(3..=3).may_unwind().creates(Context, "pctx"),
    cu("cuCtxCreate", &[NEW_CONTEXT, ptr("ctxCreateParams"), FLAGS, DEV]).versions(4..=4).may_unwind().creates(Context, "pctx"),
    cu("cuCtxDestroy", &[ptr("ctx")]).versions(1..=2).may_unwind().destroys(Context, "ctx"),
    cu("cuCtxSetCurrent", &[ptr("ctx")]).incidental(),
    cu("cuCtxPushCurrent", &[ptr("ctx")]).versions(1..=2).incidental(),
    cu("cuCtxPopCurrent", &[NEW_CONTEXT]).versions(1..=2).incidental(),
    cu("cuCtxSynchronize", &[]).may_unwind(),
    cu("cuCtxSynchronize", &[ptr("ctx")]).versions(2..=2).may_unwind(),
    cu("cuCtxRecordEvent", &[ptr("hCtx"), EVENT]),
    cu("cuCtxWaitEvent", &[ptr("hCtx"), EVENT]),

    cu("cuStreamCreate", &[output("phStream", PTR), val("Flags", STREAM_FLAGS)]).creates(Stream, "phStream"),
    cu("cuStreamCreateWithPriority", &[output("phStream", PTR), val("flags", STREAM_FLAGS), val("priority", INT)]).creates(Stream, "phStream"),
    cu("cuStreamDestroy", &[STREAM]).versions(1..=2).destroys(Stream, "hStream"),
    cu("cuStreamSynchronize", &[STREAM]).may_unwind(),
    cu("cuStreamQuery", &[STREAM]).folded(fold::RUN),
    cu("cuStreamWaitEvent", &[STREAM, EVENT, FLAGS_UPPER]),
    cu("cuStreamBeginCapture", &[STREAM]),
    cu("cuStreamBeginCapture", &[STREAM, MODE]).versions(2..=2),
    cu("cuStreamBeginCaptureToGraph", &[STREAM, GRAPH, ptr("dependencies"), ptr("dependencyData"), val("numDependencies", U64), MODE]),
    cu("cuStreamEndCapture", &[STREAM, output("phGraph", PTR)]),
    cu("cuStreamIsCapturing", &[STREAM, output("captureStatus", CAPTURE_STATUS)]).incidental(),
    cu("cuStreamGetCaptureInfo", &[STREAM, STATUS, CAPTURE_ID]).incidental(),
    cu("cuStreamGetCaptureInfo", &[STREAM, STATUS, CAPTURE_ID, output("graph_out", PTR)]).versions(2..=3).incidental(),
    cu("cuStreamUpdateCaptureDependencies", &[STREAM, ptr("dependencies"), val("numDependencies", U64), FLAGS]),
    cu("cuStreamUpdateCaptureDependencies", &[STREAM, ptr("dependencies"), ptr("dependencyData"), val("numDependencies", U64), FLAGS]).versions(2..=2),

    cu("cuGraphInstantiate", &[NEW_EXECUTABLE, GRAPH]).versions(1..=2),
    cu("cuGraphInstantiateWithFlags", &[NEW_EXECUTABLE, GRAPH, WIDE_FLAGS]),
    cu("cuGraphInstantiateWithParams", &[NEW_EXECUTABLE, GRAPH]),
    cu("cuGraphExecUpdate", &[EXECUTABLE, GRAPH]).versions(1..=2).routine(&[(4, DEINITIALIZED), (910, "CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE")]),
    // It replays the graph's collectives, with no call of NCCL.
    cu("cuGraphLaunch", &[GRAPH, STREAM]).may_unwind().sheddable().asynchronous(),
    cu("cuGraphExecDestroy", &[EXECUTABLE]),
    cu("cuGraphDestroy", &[GRAPH]),

    cu("cuEventCreate", &[output("phEvent", PTR), val("Flags", EVENT_FLAGS)]).creates(Event, "phEvent"),
    cu("cuEventDestroy", &[EVENT]).versions(1..=2).destroys(Event, "hEvent"),
    cu("cuEventRecord", &[EVENT, STREAM]),
    cu("cuEventRecordWithFlags", &[EVENT, STREAM, FLAGS]),
    cu("cuEventQuery", &[EVENT]).folded(fold::RUN),
    cu("cuEventSynchronize", &[EVENT]).may_unwind(),
    cu("cuEventElapsedTime", &[output("pMilliseconds", Type::Float), ptr("hStart"), ptr("hEnd")]).versions(1..=2).incidental(),

    cu("cuDeviceCanAccessPeer", &[output("canAccessPeer", INT), DEV, val("peerDev", INT)]),
    cu("cuCtxEnablePeerAccess", &[ptr("peerContext"), FLAGS_UPPER]),
    cu("cuCtxDisablePeerAccess", &[ptr("peerContext")]),

    cu("cuIpcGetMemHandle", &[output("pHandle", IPC_HANDLE), ptr("dptr")]),
    cu("cuIpcOpenMemHandle", &[output("pdptr", PTR), on_stack("handle", IPC_HANDLE), FLAGS_UPPER]).versions(1..=2).creates(Memory, "pdptr"),
    cu("cuIpcCloseMemHandle", &[ptr("dptr")]).destroys(Memory, "dptr"),
    cu("cuIpcGetEventHandle", &[output("pHandle", IPC_HANDLE), ptr("event")]),
    cu("cuIpcOpenEventHandle", &[output("phEvent", PTR), on_stack("handle", IPC_HANDLE)]).creates(Event, "phEvent"),

    // The plain names date from 32-bit device pointers. Freeing waits for the device.
    // The hooks are UCX's, in its src/ucm/cuda/cudamem.c.
    cu("cuMemAlloc", &[output("dptr", HEX32), val("bytesize", U32)]).hooked().creates(Memory, "dptr"),
    cu("cuMemAlloc", &[NEW_MEMORY, BYTES]).versions(2..=2).hooked().creates(Memory, "dptr"),
    cu("cuMemAllocPitch", &[output("dptr", HEX32), output("pPitch", U32), val("WidthInBytes", U32), val("Height", U32), val("ElementSizeBytes", U32)]).hooked().creates(Memory, "dptr"),
    cu("cuMemAllocPitch", &[NEW_MEMORY, output("pPitch", U64), val("WidthInBytes", U64), val("Height", U64), val("ElementSizeBytes", U32)]).versions(2..=2).hooked().creates(Memory, "dptr"),
    cu("cuMemAllocManaged", &[NEW_MEMORY, BYTES, FLAGS]).hooked().creates(Memory, "dptr"),
    cu("cuMemAllocAsync", &[NEW_MEMORY, BYTES, STREAM]).hooked().creates(Memory, "dptr").asynchronous(),
    cu("cuMemAllocFromPoolAsync", &[NEW_MEMORY, BYTES, ptr("pool"), STREAM]).hooked().creates(Memory, "dptr").asynchronous(),
    cu("cuMemFree", &[val("dptr", HEX32)]).may_unwind().hooked().destroys(Memory, "dptr"),
    cu("cuMemFree", &[ptr("dptr")]).versions(2..=2).may_unwind().hooked().destroys(Memory, "dptr"),
    cu("cuMemFreeAsync", &[ptr("dptr"), STREAM]).hooked().destroys(Memory, "dptr").asynchronous(),
    cu("cuMemAllocHost", &[output("pp", PTR), val("bytesize", U32)]).creates(Memory, "pp"),
    cu("cuMemAllocHost", &[output("pp", PTR), BYTES]).versions(2..=2).creates(Memory, "pp"),
    cu("cuMemHostAlloc", &[output("pp", PTR), BYTES, FLAGS_UPPER]).creates(Memory, "pp"),
    cu("cuMemFreeHost", &[ptr("p")]).may_unwind().hooked().destroys(Memory, "p"),
    cu("cuMemHostRegister", &[ptr("p"), BYTES, FLAGS_UPPER]).versions(1..=2).creates(PinnedMemory, "p"),
    cu("cuMemHostUnregister", &[ptr("p")]).may_unwind().destroys(PinnedMemory, "p"),

    cu("cuMemAddressReserve", &[output("ptr", PTR), SIZE, val("alignment", U64), ptr("addr"), WIDE_FLAGS]).creates(AddressRange, "ptr"),
    cu("cuMemAddressFree", &[ptr("ptr"), SIZE]).destroys(AddressRange, "ptr"),
    cu("cuMemGetAllocationGranularity", &[output("granularity", U64), PROP, val("option", U32)]),
    cu("cuMemCreate", &[output("handle", PTR), SIZE, PROP, WIDE_FLAGS]).creates(Allocation, "handle"),
    // This is how to ask whether memory came from the virtual memory API.
    cu("cuMemRetainAllocationHandle", &[output("handle", PTR), ptr("addr")]).routine_if(|_, error| error == "CUDA_ERROR_INVALID_VALUE"),
    cu("cuMemRelease", &[ptr("handle")]).destroys(Allocation, "handle"),
    cu("cuMemMap", &[ptr("ptr"), SIZE, val("offset", U64), ptr("handle"), WIDE_FLAGS]).hooked().creates(Memory, "ptr"),
    cu("cuMemUnmap", &[ptr("ptr"), SIZE]).hooked().destroys(Memory, "ptr"),
    cu("cuMemSetAccess", &[ptr("ptr"), SIZE, input("desc", Type::Array { of: &Type::Struct(&ACCESS_DESC), count: "count", limit: 16 }), val("count", U64)]).modifies(Memory, "ptr"),
    cu("cuMemExportToShareableHandle", &[ptr("shareableHandle"), ptr("handle"), val("handleType", HANDLE_TYPE), WIDE_FLAGS]),
    cu("cuMemImportFromShareableHandle", &[output("handle", PTR), ptr("osHandle"), val("shHandleType", HANDLE_TYPE)]).creates(Allocation, "handle"),
    cu("cuMemGetHandleForAddressRange", &[output("handle", INT), ptr("dptr"), SIZE, val("handleType", RANGE_HANDLE_TYPE), WIDE_FLAGS]),

    // Binding blocks until every device of the team has been added.
    cu("cuMulticastCreate", &[output("mcHandle", PTR), input("prop", Type::Struct(&MULTICAST_PROP))]).creates(Allocation, "mcHandle"),
    cu("cuMulticastAddDevice", &[MULTICAST, DEV]).modifies(Allocation, "mcHandle"),
    cu("cuMulticastBindMem", &[MULTICAST, MC_OFFSET, ptr("memHandle"), val("memOffset", U64), SIZE, WIDE_FLAGS]).may_unwind().modifies(Allocation, "mcHandle"),
    cu("cuMulticastBindMem", &[MULTICAST, DEV, MC_OFFSET, ptr("memHandle"), val("memOffset", U64), SIZE, WIDE_FLAGS]).versions(2..=2).may_unwind().modifies(Allocation, "mcHandle"),
    cu("cuMulticastBindAddr", &[MULTICAST, MC_OFFSET, ptr("memptr"), SIZE, WIDE_FLAGS]).may_unwind().modifies(Allocation, "mcHandle"),
    cu("cuMulticastBindAddr", &[MULTICAST, DEV, MC_OFFSET, ptr("memptr"), SIZE, WIDE_FLAGS]).versions(2..=2).may_unwind().modifies(Allocation, "mcHandle"),
    cu("cuMulticastUnbind", &[MULTICAST, DEV, MC_OFFSET, SIZE]).modifies(Allocation, "mcHandle"),
];
