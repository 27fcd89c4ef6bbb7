"""What a task loop needs beyond arithmetic: atomics, calls and the floating-point mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from stridewise.codegen.emitter import Emitter
from stridewise.codegen.memory import Pointer
from stridewise.codegen.scalars import Flag, Index, Int

BAD_INDEX_WORDS = 3
"""How many words `report_bad_index` fills. They lie just before a run's base addresses."""

_X86_FLUSH_AND_READ_AS_ZERO = 0x8040
_ARM_FLUSH_TO_ZERO = 1 << 24


def atomic_read(word: Pointer) -> Index:
    load = f"load atomic i64, ptr {word.name} seq_cst, align 8"
    return Index(word.function, word.function.compute(load))


def atomic_add(word: Pointer, amount: Int) -> Index:
    """Add to the word, and give what it held before."""
    add = f"atomicrmw add ptr {word.name}, i64 {amount} seq_cst"
    return Index(word.function, word.function.compute(add))


def atomic_replace(word: Pointer, expected: Int, new: Int) -> Flag:
    """Write `new` if the word still holds `expected`, and say whether it did."""
    function = word.function
    pair = function.compute(f"cmpxchg ptr {word.name}, i64 {expected}, i64 {new} seq_cst seq_cst")
    return Flag(function, function.compute(f"extractvalue {{i64, i1}} {pair}, 1"))


def pointer_to(address: Index, dtype: str = "int64") -> Pointer:
    function = address.function
    return Pointer(function, function.compute(f"inttoptr i64 {address} to ptr"), dtype)


def address_of(pointer: Pointer) -> Index:
    function = pointer.function
    return Index(function, function.compute(f"ptrtoint ptr {pointer.name} to i64"))


def argument_words(k: Emitter) -> Pointer:
    """The flat list of this call's arguments."""
    return Pointer(k.function, "%arguments", "int64")


def base_addresses(k: Emitter) -> Pointer:
    """The run's table of addresses: those of its arena, its inputs and its outputs."""
    return Pointer(k.function, "%bases", "int64")


def report_bad_index(k: Emitter, call: Index, index: Index, size: Index) -> None:
    """Make the run end in an error. Only its first report is kept."""
    words = base_addresses(k) + -BAD_INDEX_WORDS
    with k.when(atomic_replace(words + 2, 0, size)):
        words.write(call)
        (words + 1).write(index)


def call_kernel(k: Emitter, code: Index, arguments: Pointer, task: Int, follows: Int = 0) -> None:
    """Run a task of another kernel, with this one's bases and scratch."""
    operands = (
        f"ptr {arguments.name}",
        "ptr %bases",
        f"i64 {task}",
        "ptr %scratch",
        f"i64 {follows}",
    )
    k.function.call(pointer_to(code).name, "void", *operands)


def call_plain(k: Emitter, code: Index) -> None:
    """Call a C function that takes nothing."""
    k.function.call(pointer_to(code).name, "void")


def pause(k: Emitter) -> None:
    """Tell the core that this is a spin loop."""
    if k.isa.architecture == "x86_64":
        k.function.intrinsic("x86.sse2.pause", "void")
    else:
        k.function.intrinsic("aarch64.hint", "void", "i32 1")


@contextmanager
def denormals_flushed(k: Emitter) -> Iterator[None]:
    """Treat denormal floats as zero in the block, and then restore the thread's own mode."""
    function = k.function
    if k.isa.architecture == "x86_64":
        saved, flushing = k.stack(1, "uint32"), k.stack(1, "uint32")
        function.intrinsic("x86.sse.stmxcsr", "void", saved)
        flushing.write(saved.read() | _X86_FLUSH_AND_READ_AS_ZERO)
        function.intrinsic("x86.sse.ldmxcsr", "void", flushing)
        yield
        function.intrinsic("x86.sse.ldmxcsr", "void", saved)
    else:
        mode = Index(function, function.intrinsic("aarch64.get.fpcr", "i64"))
        function.intrinsic("aarch64.set.fpcr", "void", mode | _ARM_FLUSH_TO_ZERO)
        yield
        function.intrinsic("aarch64.set.fpcr", "void", mode)
