"""Decode with no `Tiling`: a temporary, views made by hand, fixed cores, a message, a mark and a stage."""

from kernels_ref import Blocks, Items, Kernel, Launch, Mask, Peer, Plan, Softmax, Style, Task, Tensor, deliver


def scale_queries(core, q, scaled, scale):
    core.store(scaled, core.load(q, space="registers") * scale)


def half(core, q, k, v, blocks, mask, child, to, style):
    queries = core.load(q)
    state = Softmax.empty(core, queries.rows, style)
    for block in core.loop(blocks, stages=2):
        core.mark("handshake")
        with core.stage("scores"):
            scores = core.mask(core.matmul(queries, core.load(k[block]).T), mask, block)
        state, weights = state.weigh(core, scores, style, 1.0)
        state = state.accumulate(core, weights, core.load(v[block]), style)
    deliver(core, state.receive(core, child, style) if child else state, to, style)


def plan(problem, config, chip):
    w = problem.workload
    scaled = Tensor("scaled", problem.q.shape, "fp32").at(pack=w.group)
    first = Task(scale_queries, q=problem.q.at(pack=w.group), scaled=scaled, scale=problem.scale)
    style = Style(1.0, w.head_dim_v, w.dtype)
    shared = {"q": scaled, "k": problem.k.at(), "v": problem.v.at(), "mask": Mask(w.seq_kv), "style": style}
    tasks = [
        Task(half, rank=1, blocks=Blocks(w.seq_kv // 2, w.seq_kv, 32), child=None, to=Peer(0), **shared),
        Task(half, blocks=Blocks(0, w.seq_kv // 2, 32), child=Peer(1), to=problem.out.at(pack=w.group), **shared),
    ]
    items = Items.grid(tasks, w.batch, w.heads_kv)
    placed = items.on([n % chip.cores for n in range(len(items))])
    return Plan([Launch("scale", Items.grid([first], w.batch, w.heads_kv)), Launch("halves", placed)])


RELAY = Kernel("relay", plan, home="wormhole-n150")
