/* CUDA graphs. The graphs, nodes and objects of the two APIs are the same types. */
#include "runtime.h"

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return DRIVER(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) { return DRIVER(cuStreamEndCapture(stream, graph)); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return DRIVER(cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status));
}
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return note(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode));
}

/* CUDA 13 gave these three an argument for the edges' data, of which the stand-in has none. */
#if CUDART_VERSION >= 13000
#define EDGES(type) type edges,
#define THOSE_EDGES(type) (type)edges
#else
#define EDGES(type)
#define THOSE_EDGES(type) NULL
#endif

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, EDGES(const cudaGraphEdgeData **) size_t *count) {
    return DRIVER(cuStreamGetCaptureInfo(stream, (CUstreamCaptureStatus *)status, (cuuint64_t *)id, graph, nodes,
                                         THOSE_EDGES(const CUgraphEdgeData **), count));
}
cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t *nodes, EDGES(const cudaGraphEdgeData *)
                                                size_t count, unsigned flags) {
    return DRIVER(cuStreamUpdateCaptureDependencies(stream, nodes, NULL, count, flags));
}
cudaError_t cudaGraphAddDependencies(cudaGraph_t graph, const cudaGraphNode_t *from, const cudaGraphNode_t *to,
                                     EDGES(const cudaGraphEdgeData *) size_t count) {
    return DRIVER(cuGraphAddDependencies(graph, from, to, NULL, count));
}

cudaError_t cudaGraphAddEventRecordNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *needs, size_t count, cudaEvent_t event) {
    return DRIVER(cuGraphAddEventRecordNode(node, graph, needs, count, event));
}
cudaError_t cudaGraphAddEventWaitNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *needs, size_t count, cudaEvent_t event) {
    return DRIVER(cuGraphAddEventWaitNode(node, graph, needs, count, event));
}
cudaError_t cudaGraphAddHostNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *needs, size_t count,
                                 const struct cudaHostNodeParams *call) {
    return DRIVER(cuGraphAddHostNode(node, graph, needs, count, &(CUDA_HOST_NODE_PARAMS){call->fn, call->userData}));
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    return DRIVER(cuGraphGetNodes(graph, nodes, count));
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *data, cudaHostFn_t destroy, unsigned users, unsigned flags) {
    return DRIVER(cuUserObjectCreate(object, data, destroy, users, flags));
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) { return DRIVER(cuUserObjectRelease(object, count)); }
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
    return DRIVER(cuGraphRetainUserObject(graph, object, count, flags));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return DRIVER(cuGraphInstantiateWithFlags(executable, graph, flags));
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return DRIVER(cuGraphInstantiateWithFlags(executable, graph, flags));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) { return DRIVER(cuGraphLaunch(executable, stream)); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return DRIVER(cuGraphExecDestroy(executable)); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return DRIVER(cuGraphDestroy(graph)); }
