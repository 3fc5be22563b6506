/* CUDA graphs: capture, the nodes that NCCL adds itself, and replay.
 *
 * A node is an item of work and the nodes that it depends on, which are always older. A replay puts each item on a
 * stream of the graph's own, its lane, so branches run side by side. Nodes that were captured on one stream share a lane. */
#include "driver.h"
#include <unistd.h>

struct CUgraphNode_st { struct item item; struct tips needs; CUstream lane; struct mark done; size_t index; bool was_captured; };
struct lane { const void *key; CUstream stream; struct lane *next; };
struct CUuserObject_st { CUhostFn destroy; void *data; unsigned users; };
struct holding { CUuserObject object; unsigned count; struct holding *next; };
struct CUgraph_st {
    CUstream origin; /* until the capture ends */
    CUstreamCaptureMode mode;
    pid_t thread;
    bool invalidated, has_blocking_stream;
    CUgraph next_capture;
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

static CUgraph captures; /* those that have not ended */
static __thread CUstreamCaptureMode thread_mode;

bool is_capturing(const struct tips *tips) { return tips->graph && tips->graph->origin; }
static CUresult check(CUgraph graph) { return graph->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : OK; }
static CUresult invalidate(CUgraph graph, CUresult error) { return graph->invalidated = true, error; }

static void join(CUstream stream, CUgraph graph) {
    set_tips(&stream->tips, graph, NULL, 0);
    graph->has_blocking_stream |= stream->is_blocking;
}

CUresult capture(CUstream stream, struct item item) {
    struct tips *tips = &stream->tips;
    TRY(check(tips->graph));
    CUgraphNode node = add_node(tips->graph, lane_for(tips->graph, stream), item, tips->nodes, tips->count);
    node->was_captured = true;
    set_tips(tips, tips->graph, &node, 1);
    return OK;
}

CUresult capture_record(CUevent event, CUstream stream) {
    set_tips(&event->tips, stream->tips.graph, stream->tips.nodes, stream->tips.count);
    return check(stream->tips.graph);
}

/* A stream that waits for a captured event joins the capture. */
CUresult capture_wait(CUstream stream, CUevent event) {
    if (!is_capturing(&event->tips))
        return event->mark.stream ? invalidate(stream->tips.graph, CUDA_ERROR_STREAM_CAPTURE_ISOLATION) : check(stream->tips.graph);
    if (!is_capturing(&stream->tips)) join(stream, event->tips.graph);
    if (stream->tips.graph != event->tips.graph)
        return invalidate(event->tips.graph, invalidate(stream->tips.graph, CUDA_ERROR_STREAM_CAPTURE_MERGE));
    add_tips(&stream->tips, event->tips.nodes, event->tips.count);
    return check(stream->tips.graph);
}

/* For the default stream, a capture that its work would have to wait for. */
static CUgraph capture_behind(CUstream stream) {
    for (CUgraph graph = captures; graph && stream == stream->context->standard; graph = graph->next_capture)
        if (graph->context == stream->context && graph->has_blocking_stream) return graph;
    return NULL;
}

CUresult forbid_implicit(CUstream stream) {
    return capture_behind(stream) ? invalidate(capture_behind(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : OK;
}

CUresult forbid_capture(CUstream stream) {
    return is_capturing(&stream->tips) ? invalidate(stream->tips.graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : forbid_implicit(stream);
}

CUresult forbid_captured(CUevent event) { return event->tips.graph ? invalidate(event->tips.graph, CUDA_ERROR_CAPTURED_EVENT) : OK; }

CUresult forbid_any_capture(void) {
    for (CUgraph graph = captures; graph; graph = graph->next_capture)
        if (graph->context == current) return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return OK;
}

CUresult forbid_unsafe_call(void) {
    for (CUgraph graph = captures; graph && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED; graph = graph->next_capture) {
        bool are_global = graph->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (graph->thread == gettid() ? graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED : are_global)
            return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return OK;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = thread_mode;
    return thread_mode = *mode, *mode = previous, OK;
}

static CUresult status_of(CUstream stream, CUstreamCaptureStatus *status) {
    *status = !is_capturing(&stream->tips)     ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->tips.graph->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return capture_behind(stream) ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : OK;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    static cuuint64_t count;
    ENTER(CONTEXT); TRY(resolve(&stream));
    if (stream == stream->context->standard) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (is_capturing(&stream->tips)) return CUDA_ERROR_ILLEGAL_STATE;
    captures = NEW(struct CUgraph_st, stream, mode, gettid(), .next_capture = captures, .id = ++count, .context = stream->context, .users = 1);
    return join(stream, captures), OK;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    return status_of(stream, status);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **nodes, const CUgraphEdgeData **edges, size_t *count) {
    ENTER(CONTEXT); TRY(resolve(&stream)); TRY(status_of(stream, status));
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return OK;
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

/* Whether all the work that was captured leads to these tips. */
static bool is_joined(const struct tips *tips) {
    const struct tips *all = &tips->graph->all;
    bool *leads = calloc(all->count + 1, sizeof *leads), joined = true;
    for (size_t i = 0; i < tips->count; i++) leads[tips->nodes[i]->index] = true;
    for (size_t i = all->count; i--;) {
        CUgraphNode node = all->nodes[i];
        for (size_t j = 0; leads[i] && j < node->needs.count; j++) leads[node->needs.nodes[j]->index] = true;
        joined &= leads[i] || !node->was_captured;
    }
    return free(leads), joined;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *result) {
    ENTER(CONTEXT); TRY(resolve(&stream));
    if (!is_capturing(&stream->tips)) return CUDA_ERROR_ILLEGAL_STATE;
    CUgraph graph = stream->tips.graph;
    if (graph->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
    if (graph->thread != gettid() && graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    CUresult error = check(graph) ?: is_joined(&stream->tips) ? OK : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    CUgraph *link = &captures;
    while (*link != graph) link = &(*link)->next_capture;
    *link = graph->next_capture;
    graph->origin = NULL;
    if (error) release(graph);
    return *result = error ? NULL : graph, error;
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
