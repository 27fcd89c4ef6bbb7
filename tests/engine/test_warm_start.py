"""A second start reads its plans from the cache, and any weights that are slow to pack."""

import numpy as np
import onnx
import pytest

import stridewise as sw
from harness import noise
from onnx_models import parse
from stridewise.base import parallel
from stridewise.base.files import cache
from stridewise.lowering.constants import Constants
from stridewise.lowering.convolution import choice


def two_products(dtype):
    tensor = f"{dtype.removesuffix('32')}[4, 300]"
    text = f"net ({tensor} x) => ({tensor} z) {{ y = MatMul(x, a) z = MatMul(y, b) }}"
    return parse(text, a=noise(300, 300, dtype=dtype), b=noise(300, 300, dtype=dtype, seed=1))


def test_weights_that_are_quick_to_pack_are_not_cached(own_cache):
    sw.compile(two_products("float32"))
    assert "weights" not in {entry.kind for entry in cache.entries()}


@pytest.mark.parametrize("threads", [1, 3])
def test_narrow_weights_are_not_packed_again(own_cache, tmp_path, monkeypatch, threads):
    onnx.save(two_products("float16"), tmp_path / "net.onnx")
    monkeypatch.setattr(parallel, "BYTES_PER_THREAD", 1000)
    x = noise(4, 300, dtype="float16")
    expected = sw.compile(tmp_path / "net.onnx", threads=threads)(x)
    monkeypatch.delattr(Constants, "_pack")
    np.testing.assert_array_equal(sw.compile(tmp_path / "net.onnx", threads=threads)(x), expected)


@pytest.mark.parametrize("taps", [1, 3])
def test_no_plan_is_priced_again(own_cache, monkeypatch, taps):
    text = "net (float[1, 16, 9, 9, 9] x) => (float[1, 16, ?, ?, ?] y) { y = Conv(x, w) }"
    source = parse(text, w=noise(16, 16, taps, taps, taps))
    choice._choose.cache_clear()
    expected = str(sw.compile(source).explain())
    choice._choose.cache_clear()
    monkeypatch.delattr(choice, "_cheapest")
    assert str(sw.compile(source).explain()) == expected
