"""Large weights are read where they lie in a file, and the rest is parsed as it would have been."""

import random

import numpy as np
import onnx
import pytest

import stridewise as sw
from harness import noise
from onnx_models import parse
from stridewise import formats
from stridewise.formats import from_onnx, onnx_outline
from stridewise.formats.onnx_outline import Outline

WEIGHTS = {"a": noise(100, 90), "bias": noise(90), "b": noise(90, 110, seed=1)}
TEXT = """net (float[3, 100] x) => (float[3, 110] y) {
    s = MatMul(x, a) t = Add(s, bias) y = MatMul(t, b)
}"""
CONTENT = parse(TEXT, **WEIGHTS).SerializeToString()


def parsed(content, held=()):
    """The model with its weights put back, or None if it cannot be parsed."""
    try:
        model = from_onnx.parse(content)
    except sw.ModelError:
        return None
    for tensor in model.graph.initializer:
        if tensor.raw_data in held:
            tensor.raw_data = bytes(held[tensor.raw_data])
    return model.SerializeToString()


def test_large_weights_are_views_of_the_content():
    graph, whole = formats.read(CONTENT).graph, np.frombuffer(CONTENT, np.uint8)
    constants = [node.inputs[1].data for node in graph.nodes]
    assert [np.shares_memory(data, whole) for data in constants] == [True, False, True]
    assert [data.tobytes() for data in constants] == [w.tobytes() for w in WEIGHTS.values()]


@pytest.mark.parametrize("padding", range(4))
def test_weights_at_any_alignment_give_the_same_bits(padding):
    model, x = parse(TEXT, **WEIGHTS), noise(3, 100)
    model.producer_name = "p" * padding
    content = bytearray(model.SerializeToString())  # This is not cached, which would align it.
    np.testing.assert_array_equal(sw.compile(content)(x), sw.compile(model)(x))


def test_a_large_weight_of_the_wrong_size_is_refused():
    model = onnx.load_from_string(CONTENT)
    model.graph.initializer[0].raw_data += bytes(4)
    with pytest.raises(sw.ModelError, match='the size of the weight "a" disagrees'):
        sw.compile(model.SerializeToString())


def test_a_file_of_many_tiny_fields_is_left_to_the_parser():
    content = CONTENT[:2] * len(CONTENT) + CONTENT
    assert Outline.of(content) == (content, {})


def test_a_damaged_file_means_the_same_with_and_without_its_weights(monkeypatch):
    monkeypatch.setattr(onnx_outline, "SMALLEST_HELD_BYTES", 20)
    monkeypatch.setattr(onnx_outline, "BYTES_PER_FIELD", 1)
    content = parse(TEXT, a=noise(9), bias=noise(2), b=noise(40)).SerializeToString()
    draw, readable = random.Random(0), 0
    for _ in range(2000):
        mutant = bytearray(content * draw.choice((1, 1, 2)))  # Two messages in a row are merged.
        mutant[draw.randrange(len(mutant))] = draw.randrange(256)
        mutant = bytes(mutant[: draw.choice((None, None, draw.randrange(len(mutant))))])
        outline, expected = Outline.of(mutant), parsed(mutant)
        assert parsed(*outline) == expected
        readable += bool(expected and outline.held)
    assert readable > 500
