"""What every test shares: the `--long` flag, the targets, and a cache that is not the user's."""

import os
import signal
import tempfile

import pytest

from stridewise import graph, passes
from stridewise.codegen import host_targets


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if "STRIDEWISE_CACHE" not in os.environ:  # set it to keep compiled kernels between runs
        folder = tempfile.TemporaryDirectory(prefix="stridewise-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["STRIDEWISE_CACHE"] = folder.name


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        long = [item for item in items if item.get_closest_marker("long")]
        items[:] = [item for item in items if not item.get_closest_marker("long")]
        config.hook.pytest_deselected(items=long)


def pytest_generate_tests(metafunc):
    """A test that takes a `target` runs once for each that this CPU can execute.

    Two with the same vectors differ only in narrow multiplies, so then the better stands for both.
    Those multiplies' tests take an `integer_target`, which is every one.
    """
    best, *others = host_targets()
    distinct = [best, *(each for each in others if each.name not in ("avx512", "avx2-vnni"))]
    for name, targets in (("target", distinct), ("integer_target", host_targets())):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, targets, ids=lambda target: target.name)


@pytest.fixture(autouse=True, scope="session")
def verify_after_each_pass():
    def verify(name, result):
        try:
            graph.verify(result)
        except Exception as error:  # The product may catch its own errors, but not a failure.
            pytest.fail(f"the pass {name} left a faulty graph: {error}")

    with passes.observing(verify):
        yield


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def wide_file(tmp_path):
    import onnx

    from onnx_models import WIDE, conv_model

    onnx.save(conv_model(width=WIDE), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"
