"""Object code: it calls nothing outside itself, on any target, and a damaged copy is never run."""

import os
import re
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness import build, check, noise
from random_graphs import random_graph
from stridewise import graph as ir
from stridewise import passes
from stridewise.base.dtypes import ITEM_BYTES
from stridewise.codegen import Routine, Target, jit
from stridewise.codegen.target import INSTRUCTION_SETS
from stridewise.formats.recipes.recurrent import plain_layer
from stridewise.graph import FUNCTIONS, Cast, Conv, Elementwise, Pool, Random, Reduce, Softmax
from stridewise.kernels.elementwise.maps import StraightMap
from stridewise.lowering import Compiler
from stridewise.lowering.views import new_view, row_major
from stridewise.runtime import Executor
from stridewise.runtime.loop import OpenMPJob, TaskLoop
from stridewise.runtime.parking import HelperLoop, OfferRun

SYMBOL_TABLE = 2
"""The kind of an ELF section, and of a Mach-O command."""

SYSTEMS = ("linux", "darwin", "win32")
on_every_system = pytest.mark.parametrize("system", SYSTEMS)


def undefined_symbols(code):
    return undefined_in_elf(code) if code.startswith(b"\x7fELF") else undefined_in_mach_o(code)


def undefined_in_mach_o(code):
    at = 32
    while (command := struct.unpack_from("<II", code, at))[0] != SYMBOL_TABLE:
        at += command[1]
    offset, count, strings = struct.unpack_from("<III", code, at + 8)
    symbols = struct.iter_unpack("<IxB10x", code[offset : offset + 16 * count])
    names = (code[strings + at :].partition(b"\0")[0] for at, home in symbols if not home)
    return [name.decode().removeprefix("_") for name in names]


def undefined_in_elf(code):
    start, entry_size, count = struct.unpack_from("<Q10xHH", code, 0x28)
    sections = [
        struct.unpack_from("<4xI16xQQI", code, start + n * entry_size) for n in range(count)
    ]
    ((_, offset, size, link),) = (each for each in sections if each[0] == SYMBOL_TABLE)
    names = code[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", code[offset : offset + size])
    return [names[at : names.index(0, at)].decode() for at, home in symbols if at and not home]


def assert_self_contained(routines):
    assert routines
    for routine in routines:
        assert undefined_symbols(jit.object_code(routine)) == [], routine


def routines_for(graphs, isa, monkeypatch, **options):
    """Lower for a CPU that may not be this one, and so load and run nothing."""
    found = {Routine(each(), (), isa): 0 for each in (TaskLoop, HelperLoop, OfferRun, OpenMPJob)}
    monkeypatch.setattr(jit, "address_of", lambda routine: found.setdefault(routine, 0))
    monkeypatch.setattr(Executor, "run", lambda *arguments: None)
    for graph in graphs:
        graph = passes.specialize(passes.simplify(graph), [x.shape for x in graph.inputs])
        strides = (
            [new_view(x.dtype, x.shape, row_major(x.rank)).strides for x in values]
            for values in (graph.inputs, graph.outputs)
        )
        Compiler(target=Target(isa), persist=False, **options).lower(graph, *strides)
    return list(found)


def every_function(dtype):
    """One long chain, which compiles much sooner than a kernel for each."""

    def chain(b, x, y):
        for name, function in FUNCTIONS.items():
            refused = dtype == "float64" and name in ("erf", "gelu")
            if dtype in function.dtypes and name != "where" and not refused:
                z = b.add(Elementwise(name), *(x, y, y)[: function.arity])
                x = b.add(Elementwise("where"), z, x, y) if function.is_test else z
        return x

    return build(chain, [noise(37, dtype=dtype)] * 2)


def every_cast(b, x):
    for dtype in ITEM_BYTES:
        x = b.add(Elementwise("sqrt"), b.add(Cast("float32"), b.add(Cast(dtype), x)))
    return x


@on_every_system
def test_the_reader_sees_a_call_to_a_library(system, monkeypatch):
    def emit(self, k):
        k.scratch.store(k.scratch.load(lanes=1).intrinsic("sin"))

    monkeypatch.setattr(StraightMap, "emit", emit)
    routine = Routine(StraightMap(None), (), replace(INSTRUCTION_SETS[0], system=system))
    assert undefined_symbols(jit.object_code(routine)) == ["sinf"]


def isas_and_systems():
    """By default, each instruction set on this system, and the commonest of each other system."""
    commonest = {("neon", "darwin"), ("avx2", "darwin"), ("avx2", "win32")}
    for isa in INSTRUCTION_SETS:
        for system in SYSTEMS:
            is_quick = system == sys.platform or (isa.name, system) in commonest
            marks = () if is_quick and isa.name not in ("amx", "avx2-vnni") else pytest.mark.long
            yield pytest.param(replace(isa, system=system), id=f"{isa.name}-{system}", marks=marks)


for_every_isa = pytest.mark.parametrize("isa", list(isas_and_systems()))


@for_every_isa
def test_no_target_needs_a_library(isa, monkeypatch):
    image = noise(2, 21, 9, 37, dtype="float16")
    operators = (
        Pool("max", (3, 3), (2, 2), (1, 1), (1, 1), (1, 1)),
        Softmax(1),
        Reduce("mean", (3,)),
    )
    graphs = [
        *map(every_function, ("float16", "float64", "int64")),
        *(build(op, [image]) for op in operators),
        build(every_cast, [noise(37)]),
        build(Random("normal", (99,), "bfloat16", 0), []),
        *(random_graph(seed)[0] for seed in range(2)),
    ]
    assert_self_contained(routines_for(graphs, isa, monkeypatch))


@pytest.mark.long
@for_every_isa
def test_no_random_graph_needs_a_library(isa, monkeypatch):
    graphs = [random_graph(seed)[0] for seed in range(2, 40)]
    assert_self_contained(routines_for(graphs, isa, monkeypatch))


@pytest.mark.long
@for_every_isa
def test_no_kernel_of_a_models_head_needs_a_library(isa, monkeypatch):
    def heads(b, x, boxes, indices, steps, weights, state):
        planes = b.add(ir.Slice((1,), (0,), (2,), (1,)), x)
        grid, whole = b.add(ir.Transpose((0, 2, 3, 1)), planes), b.add(Cast("int64"), x)
        return (
            *b.add_node(plain_layer("lstm", (True,)), steps, weights, state, state),
            *b.add_node(ir.TopK(3, 20), x),
            *b.add_node(ir.TopK(3, 1), whole),
            *b.add_node(ir.Fourier(), x),
            b.add(ir.Cumulative("sum", 1), x),
            b.add(ir.ScatterElements((ir.INDEXED, 1, 2, 3), reduction="maximum"), x, x, whole),
            b.add(ir.GridSample("nearest", "reflection"), planes, grid),
            b.add(ir.GridSample("cubic"), x, grid),
            b.add(ir.RoiAlign("max", (2, 2), 1, 0, True), x, boxes, indices),
        )

    arrays = [noise(2, 21, 9, 202), noise(3, 4), noise(3, dtype="int64")]
    arrays += [noise(5, 7, 4 * 260), noise(1, 4 * 260, 260), noise(1, 7, 260)]
    assert_self_contained(routines_for([build(heads, arrays)], isa, monkeypatch))


def test_what_this_process_has_loaded_needs_no_library():
    check(Softmax(0), noise(5))
    assert_self_contained(jit.loaded_routines()[-20:])


@on_every_system
def test_arm_code_leaves_x18_to_the_system(system, monkeypatch):
    (neon,) = (replace(isa, system=system) for isa in INSTRUCTION_SETS if isa.name == "neon")
    graph = build(Conv((1, 1), (1, 1), (1, 1), (1, 1)), [noise(1, 3, 19, 23), noise(20, 3, 3, 3)])
    code = "".join(map(jit.assembly, routines_for([graph], neon, monkeypatch)))
    used = set(map(int, re.findall(r"\b[xw](\d+)\b", code)))
    assert {17, 19, 28} <= used  # so it would have been taken
    assert 18 not in used


def test_a_damaged_object_is_rebuilt(tmp_path):
    def run():
        script = (
            "from harness import *; from stridewise.graph import *; check(Softmax(0), noise(9))"
        )
        environment = {**os.environ, "STRIDEWISE_CACHE": str(tmp_path)}
        tests = Path(__file__).parents[1] / "support"
        subprocess.run([sys.executable, "-c", script], cwd=tests, env=environment, check=True)
        return {path: path.read_bytes() for path in sorted((tmp_path / "code").iterdir())}

    sound = run()
    (truncated, first), (overwritten, second), *_ = sound.items()
    truncated.write_bytes(first[: len(first) // 2])
    overwritten.write_bytes(second[:200] + bytes(100) + second[300:])
    assert run() == sound


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "instruction"), [("avx512", "vdpbf16ps"), ("amx", "tdpbf16ps")])
def test_only_bfloat16_precision_uses_its_instruction(name, instruction, precision, monkeypatch):
    (isa,) = (each for each in INSTRUCTION_SETS if each.name == name)
    graph = build(Conv((1,), (1,), (0,), (0,)), [noise(1, 256, 99), noise(256, 256, 1)])
    routines = routines_for([graph], isa, monkeypatch, precision=precision)
    users = [routine for routine in routines if instruction in jit.assembly(routine)]
    assert bool(users) == (precision == "bfloat16")
    for routine in users:
        assert_self_contained([routine._replace(isa=replace(isa, system=n)) for n in SYSTEMS])


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("avx512", "vpdpwssd", "vpmaddwd"),  # LLVM would split most of them
        ("avx2-vnni", "vpdpwssd", "vpmaddwd"),
        ("avx2", "vpmaddwd", "vpdpwssd"),
        ("neon", r"fmla\s+v\d+\.8h", "smlal"),
    ],
)
def test_reduced_precision_uses_each_cpu_s_instruction(name, wanted, unwanted, monkeypatch):
    (isa,) = (each for each in INSTRUCTION_SETS if each.name == name)
    weights = noise(128, 128)
    graph = build(lambda b, x: b.add(ir.MatMul(), x, b.constant(weights)), [noise(96, 128)])
    routines = routines_for([graph], isa, monkeypatch, precision="reduced")
    code = jit.assembly(routines[-1])
    assert re.search(wanted, code) and unwanted not in code
