/* CUDA graphs: capture, the nodes that NCCL adds itself, and replay.
 *
 * A node is an item of work and the nodes that it depends on, which are always older. A replay puts each item on a
 * stream of the graph's own, its lane, so branches run side by side. Nodes that were captured on one stream share a lane. */
#include "driver.h"

struct CUgraphNode_st { struct item item; struct tips needs; CUstream lane; struct mark done; size_t index; };
struct lane { const void *key; CUstream stream; struct lane *next; };
struct CUuserObject_st { CUhostFn destroy; void *data; unsigned users; };
struct holding { CUuserObject object; unsigned count; struct holding *next; };
struct CUgraph_st {
    CUstream origin; /* until the capture ends */
    bool invalidated;
    cuuint64_t id;
    CUcontext context;
    struct tips all;
    struct lane *lanes;
    struct holding *holdings;
    int users; /* the graph itself, and its executable forms */
    struct mark last_replay;
};
struct CUgraphExec_st { CUgraph graph; };

static void add_tips(struct tips *tips, const CUgraphNode *nodes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t known = 0;
        while (known < tips->count && tips->nodes[known] != nodes[i]) known++;
        if (known < tips->count) continue;
        if (!(tips->nodes = reallocarray(tips->nodes, tips->count + 1, sizeof *nodes))) abort();
        tips->nodes[tips->count++] = nodes[i];
    }
}

/* NODES may be the tips' own. */
static void set_tips(struct tips *tips, CUgraph graph, const CUgraphNode *nodes, size_t count) {
    struct tips fresh = {graph};
    add_tips(&fresh, nodes, count);
    free(tips->nodes);
    *tips = fresh;
}

static CUstream lane_for(CUgraph graph, const void *key) {
    for (struct lane *lane = graph->lanes; lane; lane = lane->next)
        if (lane->key == key) return lane->stream;
    graph->lanes = NEW(struct lane, key, new_stream(graph->context, false), graph->lanes);
    return graph->lanes->stream;
}

static CUgraphNode add_node(CUgraph graph, CUstream lane, struct item item, const CUgraphNode *needs, size_t count) {
    CUgraphNode node = NEW(struct CUgraphNode_st, item, .lane = lane, .index = graph->all.count);
    add_tips(&node->needs, needs, count);
    add_tips(&graph->all, &node, 1);
    return node;
}

/* Capture */

bool is_capturing(const struct tips *tips) { return tips->graph && tips->graph->origin; }
static CUresult check(CUgraph graph) { return graph->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : OK; }

CUresult capture(CUstream stream, struct item item) {
    struct tips *tips = &stream->tips;
    TRY(check(tips->graph));
    CUgraphNode node = add_node(tips->graph, lane_for(tips->graph, stream), item, tips->nodes, tips->count);
    set_tips(tips, tips->graph, &node, 1);
    return OK;
}

CUresult capture_record(CUevent event, CUstream stream) {
    set_tips(&event->tips, stream->tips.graph, stream->tips.nodes, stream->tips.count);
    return check(stream->tips.graph);
}

/* A stream that waits for a captured event joins the capture. */
CUresult capture_wait(CUstream stream, CUevent event) {
    if (!is_capturing(&stream->tips)) set_tips(&stream->tips, event->tips.graph, NULL, 0);
    if (stream->tips.graph != event->tips.graph) return CUDA_ERROR_STREAM_CAPTURE_MERGE;
    add_tips(&stream->tips, event->tips.nodes, event->tips.count);
    return check(stream->tips.graph);
}

CUresult forbid_capture(CUstream stream) {
    if (!is_capturing(&stream->tips)) return OK;
    stream->tips.graph->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

static CUstreamCaptureStatus status_of(CUstream stream) {
    if (!is_capturing(&stream->tips)) return CU_STREAM_CAPTURE_STATUS_NONE;
    return stream->tips.graph->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    static cuuint64_t captures;
    ENTER(CONTEXT); TRY(resolve(&stream));
    if (stream == stream->context->standard) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (is_capturing(&stream->tips)) return CUDA_ERROR_ILLEGAL_STATE;
    set_tips(&stream->tips, NEW(struct CUgraph_st, stream, .id = ++captures, .context = stream->context, .users = 1), NULL, 0);
    return OK;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    return *status = status_of(stream), OK;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **nodes, const CUgraphEdgeData **edges, size_t *count) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    if ((*status = status_of(stream)) != CU_STREAM_CAPTURE_STATUS_ACTIVE) return OK;
    if (id) *id = stream->tips.graph->id;
    if (graph) *graph = stream->tips.graph;
    if (nodes) *nodes = stream->tips.nodes;
    if (edges) *edges = NULL;
    if (count) *count = stream->tips.count;
    return OK;
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes, const CUgraphEdgeData *edges, size_t count, unsigned flags) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    if (!is_capturing(&stream->tips)) return CUDA_ERROR_ILLEGAL_STATE;
    if (flags & CU_STREAM_SET_CAPTURE_DEPENDENCIES) set_tips(&stream->tips, stream->tips.graph, nodes, count);
    else add_tips(&stream->tips, nodes, count);
    return OK;
}

static void release_object(CUuserObject object, unsigned count, CUstream stream) {
    if (!(object->users -= count)) enqueue(stream, (struct item){HOST_FUNCTION, .function = object->destroy, .target = object->data});
}

/* The last user's going lets go of what the graph holds, once its replays are over. */
static void release(CUgraph graph) {
    if (--graph->users) return;
    CUstream after = lane_for(graph, graph);
    enqueue(after, (struct item){WAIT, .mark = graph->last_replay});
    for (struct holding *held = graph->holdings; held; held = held->next) release_object(held->object, held->count, after);
    for (struct lane *lane = graph->lanes; lane; lane = lane->next) lane->stream->destroyed = true;
    announce_change();
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *result) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    if (!is_capturing(&stream->tips)) return CUDA_ERROR_ILLEGAL_STATE;
    CUgraph graph = stream->tips.graph;
    if (graph->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
    graph->origin = NULL;
    *result = graph->invalidated ? NULL : graph;
    if (graph->invalidated) release(graph);
    return check(graph);
}

/* Nodes that are added by name, and objects that live as long as a graph */

CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *needs, size_t count, CUevent event) {
    ENTER(HEALTHY);
    return *node = add_node(graph, lane_for(graph, event), (struct item){RECORD, .event = event}, needs, count), OK;
}

CUresult cuGraphAddEventWaitNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *needs, size_t count, CUevent event) {
    ENTER(HEALTHY);
    return *node = add_node(graph, lane_for(graph, event), (struct item){WAIT, .event = event}, needs, count), OK;
}

CUresult cuGraphAddHostNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *needs, size_t count, const CUDA_HOST_NODE_PARAMS *call) {
    ENTER(HEALTHY);
    struct item item = {HOST_FUNCTION, .function = call->fn, .target = call->userData};
    return *node = add_node(graph, count ? needs[0]->lane : lane_for(graph, NULL), item, needs, count), OK;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, const CUgraphEdgeData *edges, size_t count) {
    ENTER(HEALTHY);
    for (size_t i = 0; i < count; i++) {
        if (from[i]->index >= to[i]->index) return CUDA_ERROR_NOT_SUPPORTED;
        add_tips(&to[i]->needs, &from[i], 1);
    }
    return OK;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ENTER(HEALTHY);
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = i < graph->all.count ? graph->all.nodes[i] : NULL;
    if (!nodes || *count > graph->all.count) *count = graph->all.count;
    return OK;
}

CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned users, unsigned flags) {
    ENTER(HEALTHY);
    return *object = NEW(struct CUuserObject_st, destroy, data, users), OK;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
    ENTER(CONTEXT);
    CUstream stream = new_stream(current, false);
    release_object(object, count, stream);
    return stream->destroyed = true, OK;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    ENTER(HEALTHY);
    if (!(flags & CU_GRAPH_USER_OBJECT_MOVE)) object->users += count;
    graph->holdings = NEW(struct holding, object, count, graph->holdings);
    return OK;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER(HEALTHY);
    return release(graph), OK;
}

/* Replay */

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    ENTER(CONTEXT);
    graph->users++;
    return *executable = NEW(struct CUgraphExec_st, graph), OK;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER(HEALTHY);
    if (!executable->graph) return CUDA_ERROR_INVALID_VALUE;
    release(executable->graph);
    return executable->graph = NULL, OK;
}

static void wait_for(CUstream stream, struct mark mark) { enqueue(stream, (struct item){WAIT, .mark = mark}); }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER(CONTEXT); TRY(resolve(&stream)); TRY(forbid_capture(stream));
    CUgraph graph = executable->graph;
    if (!graph) return CUDA_ERROR_INVALID_VALUE;
    wait_for(stream, graph->last_replay);
    for (struct lane *lane = graph->lanes; lane; lane = lane->next) wait_for(lane->stream, end_of(stream));
    for (size_t i = 0; i < graph->all.count; i++) {
        CUgraphNode node = graph->all.nodes[i];
        struct item item = node->item;
        if (item.owned) item.owned = copy_of(item.owned, item.bytes);
        if (item.kind == WAIT) item.mark = item.event->mark;
        for (size_t j = 0; j < node->needs.count; j++) wait_for(node->lane, node->needs.nodes[j]->done);
        enqueue(node->lane, item);
        node->done = end_of(node->lane);
    }
    for (struct lane *lane = graph->lanes; lane; lane = lane->next) wait_for(stream, end_of(lane->stream));
    return graph->last_replay = end_of(stream), OK;
}
