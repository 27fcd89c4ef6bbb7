"""The one way to hold and run a compiled graph: a program for each signature of its inputs."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from stridewise import passes
from stridewise.base import forking, hardware
from stridewise.base.arrays import (
    ArraySpec,
    Sizes,
    dense_strides,
    describe_input,
    is_channels_last,
    to_numpy,
)
from stridewise.base.cancel import Cancel
from stridewise.base.dtypes import Array, numpy_dtype
from stridewise.base.errors import ResourceError
from stridewise.base.files.mapping import drop_pages
from stridewise.base.tracing import Trace, current, derive
from stridewise.engine.classes import SizeClasses
from stridewise.engine.signature import InputSpec, check
from stridewise.formats.imported import Imported
from stridewise.graph import FREE, Graph
from stridewise.graph.shape_rules import quoted
from stridewise.lowering import Compiler
from stridewise.runtime import Executor, Program
from stridewise.runtime.pages import RECYCLED_OUTPUT_SIZES, Recycler

PROGRAMS_KEPT = 32
"""How many signatures keep their programs. Another one's is filled in from its size class."""
UNTRACED = "The model's arithmetic on its sizes cannot be traced, so each shape is compiled anew."

V = TypeVar("V")
Positions = tuple[int, ...] | None
"""Which of a graph's outputs are wanted. None stands for all."""


class OutputSpec(Protocol):
    """The layout of an output, from which each call makes a new array or tensor."""

    strides: Sizes
    nbytes: int

    def allocate(self) -> tuple[Any, int]: ...


class Variant(NamedTuple):
    """A graph's program for one signature, with the outputs that each run of it allocates."""

    program: Program
    outputs: Sequence[OutputSpec]
    executor: Executor

    def allocate(self, addresses: list[int]) -> list[Any]:
        """Make new outputs, and append their addresses to those of the inputs."""
        results = []
        for spec in self.outputs:
            result, address = spec.allocate()
            results.append(result)
            addresses.append(address)
        return results

    def run(self, addresses: list[int], cancel: Cancel | None = None) -> list[Any]:
        results = self.allocate(addresses)
        self.executor.run(self.program, addresses, cancel)
        return results


Lowering = Callable[[Sequence[InputSpec], Trace | None], Variant]
"""Makes the variant for some inputs. If they come from a trace, then the variant is traced too."""


class Executable(ABC, Generic[V]):
    """A simplified graph, with the variants of it that were used last.

    `variant(*signature)` finds or compiles one. Every call of the graph makes a signature, so it
    consists of plain tuples, which are several times quicker to make than named ones.
    """

    def __init__(self, graph: Graph, compiler: Compiler, executor: Executor) -> None:
        self.graph, self.compiler, self.executor = graph, compiler, executor
        # Without the proxy, a dropped model would keep its memory until the collector came.
        compile_ = functools.partial(type(self)._compile, weakref.proxy(self))
        self.variant = functools.lru_cache(PROGRAMS_KEPT)(compile_)
        self.classes = SizeClasses[Variant](graph)
        self._shaping = tuple(passes.shaping_inputs(graph))
        self._is_free = has_free_sizes(graph) or bool(self._shaping)

    @abstractmethod
    def _compile(self, *signature: Any) -> V:
        """Make the variant for a signature that is not in the cache."""

    def _from_class(self, key: Hashable, inputs: Sequence[InputSpec], lower: Lowering) -> Variant:
        """What `lower` gives for these inputs, through their size class if any size is free."""
        if self._is_free and (variant := self.classes.variant(key, inputs, lower)):
            return variant
        variant = lower(inputs, None)  # It words any refusal for these very sizes.
        if self._is_free:
            variant.program.notes += (UNTRACED,)
        return variant

    def _specialize(
        self, graph: Graph, inputs: Sequence[InputSpec], trace: Trace | None = None
    ) -> Graph:
        values = {n: x.values for n, x in enumerate(inputs) if x.values is not None}
        with forking.held_off():
            return passes.specialize(graph, [x.shape for x in inputs], values, trace)

    def _lower(
        self,
        graph: Graph,
        inputs: Sequence[Sizes],
        outputs: Sequence[tuple[OutputSpec, Sizes]],
        in_arena: bool = False,
        trace: Trace | None = None,
    ) -> Variant:
        """Compile a specialized graph for these strides of its inputs and outputs, if it fits."""
        specs, strides = [spec for spec, _ in outputs], [each for _, each in outputs]
        require_memory(_bytes_of(current(specs), in_arena))
        program = self.compiler.lower(
            graph, inputs, strides, outputs_in_arena=in_arena, trace=trace
        )
        return derive(_checked_variant, program, specs, self.executor, in_arena)


def _checked_variant(
    program: Program, outputs: Sequence[OutputSpec], executor: Executor, in_arena: bool
) -> Variant:
    require_memory(_bytes_of(outputs, in_arena) + program.arena_bytes)
    return Variant(program, outputs, executor)


def _bytes_of(outputs: Sequence[OutputSpec], in_arena: bool) -> int:
    return 0 if in_arena else sum(spec.nbytes for spec in outputs)


class ArrayExecutable(Executable[Variant]):
    """A graph that checks the caller's arrays against its ports, and gives NumPy arrays."""

    def __init__(self, imported: Imported, compiler: Compiler, executor: Executor) -> None:
        super().__init__(imported.graph, compiler, executor)
        self.imported = imported
        self._roles = [f"input {quoted(port.name)}" for port in imported.inputs]

    def bind(
        self, given: Sequence[Any], wanted: Positions = None, in_arena: bool = False
    ) -> tuple[Variant, list[int], list[object]]:
        """The variant for these inputs, their addresses, and what keeps the addresses valid."""
        owners, signature, addresses = [], [], []
        for index, x in enumerate(given):
            owner, key, address = describe_input(x, self._roles[index])
            if index in self._shaping:
                key += (to_numpy(owner, self._roles[index]).tobytes(),)
            owners.append(owner)
            signature.append(key)
            addresses.append(address)
        return self.variant(wanted, in_arena, *signature), addresses, owners

    def declared_variant(self, wanted: Positions = None, in_arena: bool = False) -> Variant | None:
        """The variant for contiguous inputs, or None if only actual inputs can settle the sizes."""
        ports = self.imported.inputs
        if self._shaping or any(isinstance(size, str) for port in ports for size in port.shape):
            return None
        signature = ((numpy_dtype(port.dtype), port.shape, None) for port in ports)
        return self.variant(wanted, in_arena, *signature)

    @contextmanager
    def output_in_arena(
        self, x: Array, cancel: Cancel | None = None, executor: Executor | None = None
    ) -> Iterator[Array]:
        """Compute the first output, which lies in the arena and lasts until the block ends.

        By the last layer most of the arena is free, so the output seldom takes more memory.
        """
        (program, outputs, _), addresses, _owners = self.bind([x], (0,), in_arena=True)
        with (executor or self.executor).holding_arena(program, addresses, cancel) as arena:
            yield cast(ArraySpec, outputs[0]).within(arena, *program.output_offsets)

    def release_weights(self) -> None:
        self.variant.cache_clear()
        self.classes.clear()
        self.compiler.release()
        _page_out_constants(self.graph)

    def _compile(self, *signature: Any) -> Variant:
        wanted, in_arena, *keys = signature
        return self.variant_for([InputSpec.of(*key) for key in keys], wanted, in_arena)

    def variant_for(
        self, inputs: Sequence[InputSpec], wanted: Positions = None, in_arena: bool = False
    ) -> Variant:
        """Make the variant for such inputs."""
        check(self.imported.inputs, inputs)
        lower = functools.partial(self._lower_arrays, wanted, in_arena)
        return self._from_class((wanted, in_arena), inputs, lower)

    def keep_ready(self, inputs: Sequence[InputSpec], wanted: Positions = None) -> Variant | None:
        """Lower the size class of such inputs for good. Gives None if tracing them fails."""
        lower = functools.partial(self._lower_arrays, wanted, False)
        return self.classes.variant((wanted, False), inputs, lower, keep=True)

    def _lower_arrays(
        self, wanted: Positions, in_arena: bool, inputs: Sequence[InputSpec], trace: Trace | None
    ) -> Variant:
        graph = self.graph
        if wanted is not None:
            graph = replace(graph, outputs=tuple(graph.outputs[index] for index in wanted))
        graph = self._specialize(graph, inputs, trace)
        recycler, outputs = self.executor.outputs, []
        for y, is_last in zip(graph.outputs, self._channels_last(graph, inputs), strict=True):
            spec = derive(_array_spec, y.dtype, y.shape, is_last, recycler)
            outputs.append((spec, dense_strides(y.shape, is_last)))
        variant = self._lower(graph, [x.strides for x in inputs], outputs, in_arena, trace)
        _page_out_constants(graph)  # the program reads packed copies of most of them
        return variant

    def _channels_last(self, graph: Graph, inputs: Sequence[InputSpec]) -> list[bool]:
        """Which outputs of the specialized graph are laid out channels-last."""
        return _following_first(graph, inputs)


def _array_spec(dtype: str, shape: Sizes, is_last: bool, recycler: Recycler) -> ArraySpec:
    spec = ArraySpec(dtype, shape, is_last)
    if spec.nbytes in RECYCLED_OUTPUT_SIZES:
        spec.memory_source = recycler.take
    return spec


def has_free_sizes(graph: Graph) -> bool:
    return any(FREE in x.shape for x in graph.inputs)


def _page_out_constants(graph: Graph) -> None:
    drop_pages(value.data for node in graph.nodes for value in node.inputs)


def output_specs(graph: Graph, inputs: Sequence[InputSpec]) -> list[ArraySpec]:
    """The layout that a model gives each output."""
    layouts = zip(graph.outputs, _following_first(graph, inputs), strict=True)
    return [ArraySpec(y.dtype, y.shape, is_last) for y, is_last in layouts]


def _following_first(graph: Graph, inputs: Sequence[InputSpec]) -> list[bool]:
    """Which outputs are channels-last, if each image-shaped one follows the first input."""
    ranks: tuple[int, ...] = ()
    if inputs and is_channels_last(inputs[0].shape, inputs[0].strides):
        ranks = (4, 5, len(inputs[0].shape))
    return [y.rank in ranks for y in graph.outputs]


def require_memory(size: int) -> None:
    """Refuse a size above the memory limit. The system may grant it, and then kill the process."""
    if size > (limit := hardware.memory_limit()):
        raise ResourceError(
            f"This input needs at least {size:,} bytes, but the process can have only "
            f"{limit:,.0f}. Use a smaller batch, or run the input in patches."
        )
