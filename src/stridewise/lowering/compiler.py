"""The driver of lowering, which turns a graph whose sizes are known or traced into a program."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stridewise import passes
from stridewise.base import forking
from stridewise.base.errors import Error
from stridewise.base.tracing import Trace
from stridewise.codegen import Target, default_target, jit
from stridewise.codegen.instructions.lookups import has_permutes
from stridewise.graph import Graph, Node
from stridewise.graph.shape_rules import quoted
from stridewise.kernels.conv.multiply import code_type
from stridewise.lowering.constants import Constants
from stridewise.lowering.context import Context, PlanOptions
from stridewise.lowering.link import Progress, link
from stridewise.lowering.rules import rule_of
from stridewise.lowering.rules.chains import LONGEST_CHAIN, chains_of, lower_together
from stridewise.lowering.standalone import Launcher
from stridewise.lowering.views import Buffer, View, row_major
from stridewise.runtime import Program
from stridewise.runtime.program import ARENA_BASE, FIRST_ARRAY_BASE

Strides = Sequence[tuple[int, ...]]

MOST_WEIGHT_GROWTH = 4.8
"""The most that packing may multiply a model's weights by, beyond `FREE_WEIGHT_BYTES`."""
FREE_WEIGHT_BYTES = 256 << 20
PRICE_STEP, HIGHEST_PRICE = 2, 100


class Compiler:
    """Lowers one model, for any number of input shapes, which share its packed weights."""

    def __init__(
        self,
        *,
        precision: str = "float32",
        winograd: bool = True,
        threads: int = 1,
        dynamic: bool = False,
        persist: bool = True,
        target: Target | None = None,
        progress: Progress | None = None,
    ) -> None:
        target = target or default_target()
        self.options, self.progress = PlanOptions(target, precision, winograd, dynamic), progress
        self._lock = threading.Lock()
        self._threads, self._constants = threads, Constants(persist=persist)

    def lower(
        self,
        graph: Graph,
        input_strides: Strides,
        output_strides: Strides,
        *,
        outputs_in_arena: bool = False,
        trace: Trace | None = None,
    ) -> Program:
        """The program for arrays of these strides. Outputs in the arena must be dense.

        If the sizes come from a `trace`, then the program is traced too, and serves a size class.
        """
        options = replace(self.options, dynamic=False) if trace else self.options
        trace = trace or Trace()
        with forking.held_off(), self._lock:
            graph = passes.fuse(_canonical(graph, options))
        values, all_strides = (*graph.inputs, *graph.outputs), (*input_strides, *output_strides)
        arrays = zip(values, all_strides, strict=True)
        views = [
            View(Buffer(base), value.dtype, value.shape, tuple(strides))
            for base, (value, strides) in enumerate(arrays, start=FIRST_ARRAY_BASE)
        ]
        arena_outputs = views[len(graph.inputs) :] if outputs_in_arena else []
        for view in arena_outputs:
            view.buffer.base, view.buffer.size = ARENA_BASE, view.bytes
        with forking.held_off(), self._lock:
            while _is_over_budget(context := self._plan(graph, views, options, trace)):
                options = replace(options, memory_price=options.memory_price * PRICE_STEP)
            self._constants.preload([order for order, _ in context.packing.values()], self._threads)
        notes = partial(_notes, trace)
        launches = (launch for call in context.calls for launch in call.launches)
        routines = (launch.encode(options.target).routine for launch in launches)
        with jit.compiling_ahead(routines, self._threads) as workers:
            self._pack(context, self._threads - workers)
            return link(context.calls, options.target, self.progress, arena_outputs, notes)

    def _pack(self, context: Context, threads: int) -> None:
        """Put packed weights in the place of the plan's stand-ins."""
        run = Launcher(threads, target=context.target).launch
        with forking.held_off(), self._lock:
            for order, stand_in in context.packing.values():
                packed = self._constants.packed(order, run)
                stand_in.offset, stand_in.data = packed.offset, packed.data

    def _plan(
        self, graph: Graph, views: Sequence[View], options: PlanOptions, trace: Trace
    ) -> Context:
        """Plan the calls for `views` of the inputs and outputs. Nothing is packed or compiled."""
        context = Context(graph, options, self._constants)
        outputs = list(zip(graph.outputs, views[len(graph.inputs) :], strict=True))
        for value, view in zip(graph.inputs, views, strict=False):
            context.bind(value, view)
        for value, view in outputs:
            context.reserve(value, view)
        for chain in chains_of(graph):
            done = 0
            while done < len(chain):
                trace.place = "".join(chain[done].layers[:1])
                done += _lower_front(context, chain[done : done + LONGEST_CHAIN])
        context.node, trace.place = None, ""
        for value, view in outputs:
            context.copy(context.view(value), view)
        return context

    def release(self) -> None:
        self._constants.release()


def _canonical(graph: Graph, options: PlanOptions) -> Graph:
    isa = options.target.isa
    narrows = options.precision == "reduced" and isa.converts_float16
    return passes.canonicalize(graph, code_type(options.target), has_permutes(isa), narrows=narrows)


def _notes(trace: Trace) -> tuple[str, ...]:
    if not trace.pins:
        return ()
    layer = next(filter(None, trace.pins), None)
    cause = f"Layer {quoted(layer)}" if layer else "A layer"
    return (f"{cause} needs the exact value of a free size, so each value is compiled anew.",)


def _is_over_budget(context: Context) -> bool:
    """Whether Winograd's larger weights, which a higher price can shrink, take too much room."""
    orders = [order for order, _ in context.packing.values()]
    budget = MOST_WEIGHT_GROWTH * sum(order.weights.bytes for order in orders)
    is_over = sum(order.size for order in orders) > max(budget, FREE_WEIGHT_BYTES)
    return is_over and context.options.memory_price < HIGHEST_PRICE


def _lower_front(context: Context, chain: list[Node]) -> int:
    """Lower the first node, or the first few together, and say how many."""
    context.node = node = chain[0]
    if all(0 in y.shape for y in node.outputs):
        for y in node.outputs:
            context.bind(y, context.temporary(y.dtype, y.shape, row_major(y.rank)))
        return 1
    try:
        if together := lower_together(context, chain):
            return together
        rule_of(node).lower(context, node)
    except Error as error:
        error.add_note(f"in layer {', '.join(map(repr, node.layers))}")
        raise
    return 1
