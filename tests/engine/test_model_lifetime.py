"""Saving, pickling, caching, releasing and cancelling."""

import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import stridewise as sw
from harness import noise
from onnx_models import WIDE, assert_close, conv_model, conv_reference, parse
from processes import on_linux, python
from stridewise import plan
from stridewise.base.files import cache
from stridewise.codegen import host_targets
from stridewise.runtime.pages import RECYCLED_OUTPUT_SIZES

X = noise(1, 5, 9, 11)


def run_in_new_process(path, **environment):
    """Checks the result. Gives the modules that it took, and what went to stderr."""
    np.save(path.with_name("x.npy"), X)
    script = """
        import sys, pathlib, numpy, stridewise
        path = pathlib.Path(sys.argv[1])
        y = stridewise.compile(path)(numpy.load(path.with_name("x.npy")))
        numpy.save(path.with_name("y.npy"), y)
        print(*sys.modules)
    """
    result = python(script, path, **environment)
    assert_close(np.load(path.with_name("y.npy")), conv_reference(X, WIDE))
    return set(result.stdout.split()), result.stderr


def test_importing_the_package_loads_nothing_heavy():
    modules = python("import sys, stridewise; print(*sys.modules)").stdout.split()
    assert not {"llvmlite", "ml_dtypes", "numpy", "onnx", "torch"} & set(modules)


def test_saved_and_pickled_models_give_the_same_bits(tmp_path):
    model = sw.compile(conv_model("n, 5, h, w"), threads=3, winograd=False)
    model.save(tmp_path / "net.safetensors")
    loaded = sw.load(tmp_path / "net.safetensors", threads=1, winograd=False)
    unpickled = pickle.loads(pickle.dumps(model))
    assert (loaded.threads, unpickled.threads) == (1, 3)
    for other in (loaded, unpickled):
        assert (other.inputs, other.outputs) == (model.inputs, model.outputs)
        np.testing.assert_array_equal(other(X), model(X))


def test_a_loaded_model_survives_saving_over_its_file(tmp_path):
    path = tmp_path / "net.safetensors"
    sw.compile(conv_model("n, 5, h, w")).save(path)
    loaded = sw.load(path)
    sw.compile(conv_model(width=2)).save(path)
    assert_close(loaded(X), conv_reference(X))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_an_input_whose_buffer_is_read_only_though_its_flags_say_otherwise():
    x, _ = np.broadcast_arrays(X[0], X)
    assert_close(sw.compile(conv_model())(x), conv_reference(X))


def test_a_warm_start_parses_no_onnx_and_a_damaged_cache_is_rebuilt(own_cache, wide_file):
    assert "onnx" in run_in_new_process(wide_file)[0]
    assert {entry.kind for entry in cache.entries()} >= {"code", "graph"}
    assert not {"ml_dtypes", "onnx", "torch"} & run_in_new_process(wide_file)[0]
    for index, entry in enumerate(cache.entries()):
        content = entry.path.read_bytes()
        entry.path.write_bytes(content[:-9] + (b"overwrite" if index % 2 else b""))
    assert "onnx" in run_in_new_process(wide_file)[0]


def test_a_cache_that_cannot_be_written_costs_one_warning(wide_file):
    _, stderr = run_in_new_process(wide_file, STRIDEWISE_CACHE=str(wide_file / "not a folder"))
    assert stderr.count("cannot write to its cache") == 1


def test_what_one_target_saved_or_cached_runs_on_the_others(wide_file, tmp_path, monkeypatch):
    sw.compile(wide_file).save(tmp_path / "net.safetensors")
    for target in host_targets():
        monkeypatch.setenv("STRIDEWISE_TARGET", target.name)
        for model in (sw.compile(wide_file), sw.load(tmp_path / "net.safetensors")):
            assert model.explain().target == target.name
            assert_close(model(X), conv_reference(X, WIDE))


def test_changed_external_weights_are_noticed(tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(conv_model(), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_close(sw.compile(path)(X), conv_reference(X))
    (2 * noise(7, 5, 3, 3)).tofile(tmp_path / "weights")
    assert_close(sw.compile(path)(X), 2 * conv_reference(X))


def resident_bytes(folder):
    """For each of this process's maps of files in the folder."""
    sizes, counts = [], False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        label, size, *_ = *line.split(), ""
        if not label.endswith(":"):
            counts = str(folder) in line
        elif counts and label == "Rss:":
            sizes.append(int(size) * 1024)
    return sizes


@pytest.mark.parametrize("holder", [lambda y: y, lambda y: y[0, 3:].T, memoryview])
def test_a_large_output_is_used_again_only_once_the_caller_has_dropped_it(holder):
    model, x = sw.compile(conv_model("n, 5, h, w", 64)), noise(1, 5, 400, 400)
    held = holder(model(x))
    expected, other = np.array(held), model(-x)
    assert other.nbytes in RECYCLED_OUTPUT_SIZES and not np.shares_memory(held, other)
    np.testing.assert_array_equal(held, expected)
    address, pages = other.ctypes.data, weakref.ref(other.base.base.obj)
    del other
    assert model(x).ctypes.data == address and pages() is not None
    model.release()
    assert pages() is None


@on_linux
def test_dense_weights_leave_memory_at_once_and_packed_ones_on_release(own_cache, wide_file):
    model = sw.compile(wide_file, threads=1)  # a late helper would hold the program a moment
    before = model(X)
    assert resident_bytes(own_cache) == [0]
    constants, _ = model.executable.declared_variant().program.referenced
    (packed,) = (weakref.ref(buffer.data) for buffer in constants)
    del constants
    model.release(weights=True)
    assert packed() is None
    np.testing.assert_array_equal(model(X), before)


def test_a_dropped_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        model = sw.compile(conv_model())
        model(X)
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_a_failure_in_a_plan_stops_a_running_model_which_stays_usable():
    layers = "\n".join(f"x{i + 1} = Conv<pads = [1, 1, 1, 1]>(x{i}, w)" for i in range(200))
    weight = np.zeros((64, 64, 3, 3), np.float32)
    weight[:, :, 1, 1] = np.eye(64)
    text = f"net (float[1, 64, h, w] x0) => (float[1, 64, h, w] x200) {{ {layers} }}"
    model, large = sw.compile(parse(text, w=weight), winograd=False), noise(1, 64, 512, 512)
    model.explain(large)
    outcomes = []

    def infer(cancel):
        with pytest.raises(sw.Cancelled) as caught:
            model.run({"x0": large}, cancel=cancel)
        outcomes.append(caught.type)

    with pytest.raises(ZeroDivisionError):
        plan.run(plan.Step(infer, lambda cancel: cancel.wait(0.1) / 0, concurrent=True))
    assert outcomes == [sw.Cancelled]
    assert_close(model(large[..., :8, :8]), large[..., :8, :8])
