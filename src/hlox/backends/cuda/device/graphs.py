"""CUDA graphs: recording actions, and replaying them for as long as the addresses stay the same."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from hlox.backends.cuda.device.actions import Action, Run
from hlox.backends.cuda.device.bindings import CudaError, cu
from hlox.backends.cuda.device.gpu import Gpu, Stream

_REMEMBERED_RUNS = 16


@contextlib.contextmanager
def recording(run: Run, graph: Any) -> Iterator[Stream]:
    """A stream whose launches become nodes of `graph`. The caller holds the GPU's lock."""
    stream = run.gpu.shared(("capture stream", run.capture_depth), run.gpu.new_stream)
    # Relaxed, so that a finalizer or another thread may go on using other streams.
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    cu.cuStreamBeginCaptureToGraph(stream, graph, None, None, 0, mode)
    run.capture_depth += 1
    try:
        yield stream
    finally:
        run.capture_depth -= 1
        cu.cuStreamEndCapture(stream)


def new_condition(run: Run, stream: Stream) -> int:
    """The handle through which a kernel steers a conditional node of the graph that `stream` records."""
    return int(cu.cuGraphConditionalHandleCreate(cu.cuStreamGetCaptureInfo(stream)[2], run.gpu.context, 0, 0))


def add_conditional(run: Run, stream: Stream, condition: int, branches: int | None = None) -> list[Any]:
    """Appends a switch with so many branches, or else a loop; gives the graphs of its bodies, still empty."""
    _, _, graph, before, *_ = cu.cuStreamGetCaptureInfo(stream)
    parameters, kinds = cu.CUgraphNodeParams(), cu.CUgraphConditionalNodeType
    parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    parameters.conditional.handle = condition
    parameters.conditional.type = (
        kinds.CU_GRAPH_COND_TYPE_SWITCH if branches else kinds.CU_GRAPH_COND_TYPE_WHILE
    )
    parameters.conditional.size = branches or 1
    parameters.conditional.ctx = run.gpu.context
    node = cu.cuGraphAddNode(graph, before, None, len(before), parameters)
    replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES.value
    cu.cuStreamUpdateCaptureDependencies(stream, [node], None, 1, replace)
    return [cu.CUgraph(int(body)) for body in parameters.conditional.phGraph_out]


class _Graph:
    """Actions recorded at one run's addresses. Calling it queues them on the GPU's stream."""

    def __init__(self, run: Run, actions: Sequence[Action]) -> None:
        self._gpu: Gpu = run.gpu
        self._executable = None
        graph = cu.cuGraphCreate(0)
        # A capture that fails has destroyed its graph already.
        with run.gpu.lock, recording(run, graph) as stream:
            for action in actions:
                action.launch(run, stream)
        try:
            self._executable = cu.cuGraphInstantiate(graph, 0)
        finally:
            cu.cuGraphDestroy(graph)

    def __call__(self) -> None:
        cu.cuGraphLaunch(self._executable, self._gpu.stream)

    def __del__(self) -> None:
        if self._executable is not None:
            self._gpu.dispose(lambda: cu.cuGraphExecDestroy(self._executable))


class _Stretch:
    """Actions that can all be captured, with a graph for each recent set of addresses.

    Making a graph costs several plain runs, so it waits until addresses come a second time. Only
    steered actions are recorded at once, since without a graph they would hold up the host.
    """

    def __init__(self, actions: Sequence[Action]) -> None:
        self._actions = actions
        self._steered = any(action.steered for action in actions)
        self._wants_graph = True
        self._graphs: OrderedDict[tuple[int, ...], _Graph | None] = OrderedDict()

    def _plainly(self, run: Run) -> None:
        for action in self._actions:
            action.launch(run, run.gpu.stream)

    def launch(self, run: Run) -> Callable[[], None] | None:
        """Queues the actions. Gives a function that does so again, once no better one will come."""
        replay = self._graph(run) if self._wants_graph else partial(self._plainly, run)
        if replay is None:
            self._plainly(run)
        else:
            replay()
        return replay

    def _graph(self, run: Run) -> _Graph | None:
        with run.gpu.lock:
            is_familiar = run.bases in self._graphs
            graph = self._graphs.pop(run.bases, None)
            if graph is None and (is_familiar or self._steered):
                try:
                    graph = _Graph(run, self._actions)
                except CudaError as error:
                    self._wants_graph = False
                    warnings.warn(
                        f"launching thunks one by one, as no graph could be made: {error}", stacklevel=2
                    )
            self._graphs[run.bases] = graph
            if len(self._graphs) > _REMEMBERED_RUNS:
                self._graphs.popitem(last=False)
            return graph


class Series:
    """Actions in order. The stretches that can be captured replay as graphs."""

    def __init__(self, actions: Sequence[Action]) -> None:
        self._actions = actions
        self.capturable = all(action.capturable for action in actions)
        self.steered = any(action.steered for action in actions)
        self.size = sum(action.size for action in actions)
        self._parts: list[_Stretch | Action] = []
        for capturable, group in itertools.groupby(actions, lambda action: action.capturable):
            members = list(group)
            self._parts += [_Stretch(members)] if capturable else members

    def launch(self, run: Run, stream: Stream) -> Callable[[], None] | None:
        """Queues the actions. May give a function that queues them all again, at these addresses."""
        replay = None
        for part in self._actions if run.capture_depth else self._parts:
            if isinstance(part, Action):
                part.launch(run, stream)
            else:
                replay = part.launch(run)
        return replay if self.capturable else None
