"""The command that says what Stridewise finds on this machine."""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Callable, Iterator
from importlib import metadata

import typer

from stridewise.base import hardware, settings
from stridewise.base.errors import Error
from stridewise.base.files import cache, drafts
from stridewise.codegen import default_target, host_targets
from stridewise.codegen.target import amx_is_withheld
from stridewise.engine.report import counted, mebibytes, printable
from stridewise.torch.cuda import diagnose
from stridewise.version import VERSION

_PACKAGES = ("numpy", "llvmlite", "onnx", "torch", "triton")


def doctor() -> None:
    """Show the CPU target, usable cores, memory, cache, versions, and whether CUDA works."""
    sections: dict[str, Callable[[], Iterator[str]]] = {
        "CPU target": _target,
        "CPU caches": _cpu_caches,
        "Usable cores": _cores,
        "Memory": _memory,
        "Cache folder": _cache_folder,
        "Versions": _versions,
        "CUDA": _cuda,
    }
    healthy = True
    for title, describe in sections.items():
        try:
            lines = list(describe())
        except (Error, OSError) as error:  # the other sections may be what explains it
            lines, healthy = [f"{type(error).__name__}: {error}"], False
        for row, line in enumerate(lines):
            print(f"{'' if row else title:<14}{printable(line)}", flush=True)
    raise typer.Exit(0 if healthy else 1)


def _target() -> Iterator[str]:
    isa = default_target().isa
    yield f"{isa.name}: {isa.registers} registers of {isa.lanes} float32 lanes"
    yield f"this CPU runs {', '.join(target.name for target in host_targets())}"
    if amx_is_withheld():
        yield "It also has AMX, which the system does not let this process use."
    if isa.architecture == "x86_64" and hardware.system.emulates_x86():
        yield "This Python is emulated on an Arm CPU. One that is built for Arm is far faster."


def _cpu_caches() -> Iterator[str]:
    caches = [cache for cache in sorted(hardware.cores()[0].caches) if cache.size]
    sizes = [f"L{cache.level} {cache.size >> 10:,} KiB" for cache in caches]
    yield ", ".join(sizes) or "The system does not report them, so common sizes are assumed."


def _cores() -> Iterator[str]:
    cores, groups = hardware.cores(), hardware.core_groups()
    allowed, quota = hardware.system.allowed_cpus(), hardware.system.cpu_quota()
    limit = f", with a quota of {quota:.3g}" if math.isfinite(quota) else ""
    cpus, fastest = allowed.union(*(core.cpus for core in cores)), cores[0].speed
    slower = sum(core.speed < fastest for core in cores)
    hybrid = f", {slower} of them slower" if slower else ""
    yield f"{counted(settings.default_threads(), 'thread')} by default"
    yield f"this machine has {counted(len(cores), 'physical core')}{hybrid}"
    yield f"this process may use {len(allowed)} of {len(cpus)} CPUs{limit}"
    if len(groups) > 1:
        yield f"cores share caches in groups of {', '.join(str(len(group)) for group in groups)}"


def _memory() -> Iterator[str]:
    yield f"this process may use {mebibytes(int(hardware.memory_limit()))}"


def _cache_folder() -> Iterator[str]:
    folder = settings.cache_folder().absolute()
    yield str(folder)
    nearest = next(filter(os.path.exists, (folder, *folder.parents)), folder)  # or no such drive
    try:
        drafts.check_writable(nearest)
    except OSError:
        yield "It cannot be written to. Set STRIDEWISE_CACHE to a folder that can."
    else:
        held = sum(entry.size for entry in cache.entries())
        yield f"{mebibytes(held)} of at most {mebibytes(cache.LIMIT_BYTES)}"


def _versions() -> Iterator[str]:
    yield f"stridewise {VERSION}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        try:
            yield f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            yield f"{package} is not installed"


def _cuda() -> Iterator[str]:
    status = diagnose()
    yield from (f"cuda:{index} {name}" for index, name in enumerate(status.devices))
    if status.problem:
        yield status.problem
        yield f"Remedy: {status.remedy}"
        yield "Only the layout tools in sw.torch can use a GPU. Nothing else needs one."
