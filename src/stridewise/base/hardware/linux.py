"""What Linux says of the hardware in sysfs, and of this process's limits in its control groups."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stridewise.base.hardware.topology import Cache, Core

ROOT = Path("/")

_FULL_CAPACITY = 1024
_AT_HWCAP, _HWCAP_ASIMDHP, _HWCAP_ASIMDDP = 16, 1 << 10, 1 << 20
_ARCH_PRCTL, _REQUEST_STATE_COMPONENT, _TILE_DATA = 158, 0x1023, 18


def cores() -> list[Core]:
    """The cores that are online."""
    efficient = _cpu_list(ROOT / "sys/devices/cpu_atom/cpus")  # only on Intel's hybrid CPUs
    found: dict[frozenset[int], Core] = {}
    for folder in ROOT.glob("sys/devices/system/cpu/cpu[0-9]*"):
        cpus = _cpu_list(folder / "topology/thread_siblings_list")
        if cpus and cpus not in found:
            capacity = _number(folder / "cpu_capacity") or _FULL_CAPACITY
            speed = capacity // 2 if cpus <= efficient else capacity
            found[cpus] = Core(cpus, speed, frozenset(_caches(folder)))
    return list(found.values())


def allowed_cpus() -> frozenset[int]:
    """The logical CPUs in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cpu_quota() -> float:
    """The CPUs' worth of time that the control groups grant: infinite if they set no limit."""
    return min(map(_quota, _cgroup_folders("cpu")), default=math.inf)


def memory_limit() -> float:
    """The machine's bytes of memory, or the control groups' limit if that is less."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (_number(group / name) for group in _cgroup_folders("memory") for name in names)
    return min([installed, *filter(None, limits)])


def arm_features() -> dict[str, bool]:
    """Whether an Arm CPU has each optional feature that kernels use, by LLVM's names."""
    flags = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
    return {"dotprod": bool(flags & _HWCAP_ASIMDDP), "fullfp16": bool(flags & _HWCAP_ASIMDHP)}


def enable_amx() -> bool:
    """Ask to use AMX's registers, in all threads and forked children. Linux grants that from 5.16.

    It refuses if a thread has a stack for signals that is too small to save them on.
    """
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE_COMPONENT, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def emulates_x86() -> bool:
    """Whether an x86 process is known to run on an Arm CPU. Linux's emulators hide that."""
    return False


def _caches(cpu: Path) -> Iterator[Cache]:
    for folder in cpu.glob("cache/index*"):
        if _text(folder / "type") != "Instruction":
            kibibytes = _number(folder / "size", unit="K")  # some Arm firmware leaves it out
            sharers = _cpu_list(folder / "shared_cpu_list")
            yield Cache(_number(folder / "level"), kibibytes << 10, sharers)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, since any of them may hold the limit."""
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _quota(group: Path) -> float:
    fields = _text(group / "cpu.max").split() or [
        _text(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    match fields:
        case [quota, period] if quota.isdecimal() and period.isdecimal():
            return int(quota) / int(period)
        case _:  # "max", -1, or no such group
            return math.inf


def _cpu_list(path: Path) -> frozenset[int]:
    """The CPUs that a file lists, as in "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", _text(path))
    return frozenset(cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1))


def _number(path: Path, unit: str = "") -> int:
    """The whole number in a file, or 0 if there is none."""
    text = _text(path).removesuffix(unit)
    return int(text) if text.isdecimal() else 0


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
