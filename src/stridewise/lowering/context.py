"""What a lowering rule works with: the views of its inputs, a place for its result, the calls."""

import copy
from collections import ChainMap
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.base.arrays import address_of
from stridewise.base.dtypes import ITEM_BYTES, Array
from stridewise.base.rounding import round_up
from stridewise.base.tracing import current, derive, is_traced
from stridewise.codegen import CACHE_LINE, Target
from stridewise.graph import Graph, Node, Shape, Value
from stridewise.graph.operators.fused import IDENTITY
from stridewise.kernels.common.pitches import is_crowded, uncrowded
from stridewise.lowering.constants import Constants, PackingOrder
from stridewise.lowering.destinations import Destinations
from stridewise.lowering.launch import PlannedCall
from stridewise.lowering.layouts import wanted_in_planes
from stridewise.lowering.strided import map_launch
from stridewise.lowering.views import Buffer, Order, View, innermost, new_view, row_major
from stridewise.runtime.program import ABSOLUTE_BASE, ARENA_BASE

PLANE_GAP_LINES = 171
"""A gap that spreads six planes evenly over the sets of L1, and of L2 too."""


@dataclass(frozen=True)
class PlanOptions:
    target: Target
    precision: str = "float32"
    winograd: bool = True
    dynamic: bool = False
    """Whether the graph is lowered again for other sizes, so that choices should suit those too."""
    memory_price: float = 0.03
    """Cycles that a plan is charged for each byte by which it makes weights grow."""


def _dense(table: Array) -> Array:
    return np.asarray(table, order="C")


def _size(table: Array, axis: int) -> int:
    return int(table.shape[axis])


def _with_spread_planes(view: View) -> View:
    """A new channels-last volume like this one, with a gap after each plane if they are crowded."""
    (samples, _, depth, _, _), item = view.shape, ITEM_BYTES[view.dtype]
    plane = view.strides[2]
    if not (is_traced(plane) or is_crowded(plane, item)):
        return view
    plane += PLANE_GAP_LINES * CACHE_LINE // item
    strides = (depth * plane, 1, plane, *view.strides[3:])
    return replace(view, buffer=Buffer(ARENA_BASE, samples * depth * plane * item), strides=strides)


class Context:
    """The state of one graph's lowering: where each value lies, and the calls so far."""

    def __init__(self, graph: Graph, options: PlanOptions, constants: Constants) -> None:
        self.options, self.target, self.constants = options, options.target, constants
        self.consumers = graph.consumers()
        self.calls: list[PlannedCall] = []
        self.statistics: MutableMapping[Value, View] = {}
        """The partial sums that the producer of a value gathered."""
        self.packing: MutableMapping[Hashable, tuple[PackingOrder, Buffer]] = {}
        self.node: Node | None = None
        """The node that is being lowered."""
        self.outputs = set(graph.outputs)
        self.wanted_in_planes = wanted_in_planes(graph, self.target)
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        self._views: MutableMapping[Value, View] = {}
        self._destinations = Destinations(graph)
        self._conversions: MutableMapping[tuple[Value, int], View] = {}
        self._needed_until: MutableMapping[Buffer, int] = {}

    def trial(self) -> "Context":
        """A context in which to place results for pricing. This one sees nothing of that."""
        trial = copy.copy(self)
        trial.calls, trial._destinations = [], self._destinations.trial()
        for name in ("statistics", "packing", "_views", "_conversions", "_needed_until"):
            vars(trial)[name] = ChainMap({}, vars(self)[name])
        return trial

    def add(self, call: PlannedCall) -> None:
        call.layers = call.layers or (self.node.layers if self.node else ())
        self.calls.append(call)

    def copy(self, source: View, destination: View, *, is_conversion: bool = True) -> None:
        if destination.size and not source.same_elements(destination):
            launch = map_launch(self.target, IDENTITY, [source], destination)
            name = "convert" if is_conversion else "copy"
            self.add(PlannedCall(name, [launch], is_conversion=is_conversion))

    def view(self, value: Value) -> View:
        return self._views[value] if value.data is None else self.constants.view(value)

    def constant(self, data: Array) -> View:
        """A view of a table that a rule has worked out. It may be derived from traced sizes."""
        if not is_traced(data):
            return self.constants.view(Value.constant(data))
        table, example = derive(_dense, data), current(data)
        shape = tuple(derive(_size, table, axis) for axis in range(example.ndim))
        buffer = Buffer(ABSOLUTE_BASE, 0, derive(address_of, table), table=table)
        return replace(new_view(example.dtype.name, shape, row_major(len(shape))), buffer=buffer)

    def packed(self, order: PackingOrder) -> Buffer:
        """A stand-in for packed weights, which are made only if these calls become a program."""
        key = (order.weights.buffer, order.key)
        if key not in self.packing:
            self.packing[key] = (order, Buffer(ABSOLUTE_BASE, order.size))
        return self.packing[key][1]

    def with_unit_stride(self, value: Value, axis: int) -> View:
        """A view in which `axis` is contiguous, through a conversion call if need be."""
        view = self.view(value)
        if view.is_unit(axis):
            return view
        if (value, axis) not in self._conversions:
            converted = self.temporary(view.dtype, value.shape, innermost(axis, value.rank))
            self.copy(view, converted)
            self._conversions[value, axis] = converted
        return self._conversions[value, axis]

    def operand_views(self, values: Sequence[Value], shape: Shape, axis: int | None) -> list[View]:
        """Views of an epilogue's operands. Those of the full shape are contiguous along `axis`."""
        return [
            self.view(x) if axis is None or x.shape != shape else self.with_unit_stride(x, axis)
            for x in values
        ]

    def temporary(self, dtype: str, shape: Shape, order: Order) -> View:
        """A new arena buffer, in which the innermost axis may be padded."""
        if len(shape) < 2 or is_traced(shape[order[-1]]):  # padding would suit only some sizes
            return new_view(dtype, shape, order)
        if order[-1] == len(shape) - 1 and shape[-1] < self.target.lanes:
            return new_view(dtype, shape, order)
        return new_view(dtype, shape, order, self._pitch(dtype, shape[order[-1]]))

    def bind(self, value: Value, view: View) -> None:
        """Say where a value is."""
        self._views[value] = view
        readers = [self._numbers[node] for node in self.consumers[value]]
        last = len(self._numbers) if value in self.outputs else max(readers, default=0)
        self._needed_until[view.buffer] = max(last, self._needed_until.get(view.buffer, 0))

    def reserve(self, value: Value, view: View) -> None:
        """Say where a value should end up, so that its producer can write it there."""
        self._destinations.reserve(value, view)
        self._needed_until[view.buffer] = len(self._numbers)

    def place(
        self,
        value: Value,
        order: Order,
        *,
        accepts: Callable[[View], bool] = lambda view: True,
        overwrites: Sequence[Value] = (),
        stored_as: str | None = None,
        spreads_planes: bool = False,
    ) -> View:
        """Choose and bind the memory that the current node writes its result to.

        That is the caller's array or a part of a concatenation, in whatever layout, if the kernel
        `accepts` it. Otherwise it has the given order and type, and may be the memory of one of
        `overwrites`: inputs of which the kernel reads each element just before it writes that one.
        With `spreads_planes`, a new volume's planes are kept out of each other's cache sets.
        """
        view = self._destinations.find(value, order, self._join)
        if view is None or not accepts(view) or self._burdens_readers(value, view, order):
            fresh = self.temporary(stored_as or value.dtype, value.shape, order)
            layouts = [fresh, _with_spread_planes(fresh)] if spreads_planes else [fresh]
            spent = (
                self.view(x) for x in overwrites for like in layouts if self._can_overwrite(x, like)
            )
            view = next(spent, layouts[-1])
        self.bind(value, view)
        return view

    def _pitch(self, dtype: str, size: int) -> int:
        whole_vectors = round_up(size, self.target.lanes)
        pitch = whole_vectors if 4 * whole_vectors <= 5 * size else size
        return uncrowded(pitch, ITEM_BYTES[dtype])

    def _join(self, result: Value, whole: View | None, order: Order | None) -> View | None:
        """A concatenation's memory. With an `order`, it gets a buffer if it has no fit place."""
        if order and (whole is None or self._burdens_readers(result, whole, order)):
            whole = self.temporary(result.dtype, result.shape, order)
        if whole is not None:
            self.reserve(result, whole)
        return whole

    def _burdens_readers(self, value: Value, view: View, order: Order) -> bool:
        """Whether a destination in a foreign layout would be forced on other readers too."""
        uses = len(self.consumers[value]) + (value in self.outputs)
        return uses > 1 and bool(order) and not view.is_unit(order[-1])

    def _can_overwrite(self, value: Value, wanted: View) -> bool:
        view, node = self.view(value), self.node
        return (
            node is not None
            and view.buffer.in_arena
            and (view.dtype, view.shape) == (wanted.dtype, wanted.shape)
            and view.same_elements(view.strided(wanted.shape, wanted.strides))
            and self._needed_until[view.buffer] <= self._numbers[node]
            and sum(self.view(each).buffer is view.buffer for each in node.inputs) == 1
        )
