"""Files and pickles that commit 92bfeca wrote must open, and give what they gave then."""

import inspect
import json
import pickle
from dataclasses import fields, is_dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import stridewise as sw
from graph_tools import run
from harness import assert_close
from stridewise.formats import saved, tensor_file
from stridewise.graph import Operator, Softmax
from stridewise.graph.operators import attention, fused, training
from stridewise.passes import size_arithmetic
from versions import needs_monai

SAMPLES = Path(__file__).with_name("samples") / "92bfeca"
OPERATORS = SAMPLES / "operators.safetensors"
RESULTS = dict(np.load(SAMPLES / "results.npz"))
X, Y = RESULTS["x"], RESULTS["y"]


def unpickled(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


def nodes_in(content):
    return json.loads(tensor_file.decode(content)[1][saved.METADATA_KEY])["nodes"]


def assert_whole(item):
    """Unpickling sets the fields that the pickle names, so a renamed one is silently missing."""
    if is_dataclass(item):
        assert set(vars(item)) <= {field.name for field in fields(item)}
        for field in fields(item):
            assert_whole(getattr(item, field.name))
    elif isinstance(item, tuple | list):
        for part in item:
            assert_whole(part)


def descendants(kind):
    for child in kind.__subclasses__():
        yield from (child, *descendants(child))


def test_the_table_has_every_operator_and_field_that_a_model_can_hold():
    savable = {
        kind
        for kind in descendants(Operator)
        if kind.__module__.startswith("stridewise.")
        and inspect.getmodule(kind) not in (attention, fused, size_arithmetic, training)
        and not inspect.isabstract(kind)
    }
    listed = {kind: len(keys.split()) for kind, keys in saved.OPERATORS.values()}
    assert listed == {kind: len(fields(kind)) for kind in savable}


def test_a_renamed_class_and_field_still_read_and_write_the_old_names(monkeypatch, request):
    def infer(self, x):
        return Softmax(self.along).infer(x)

    names = [("along", int), ("logarithm", bool)]
    methods = {"infer": infer, "evaluate": None}
    renamed = make_dataclass("Other", names, bases=(Operator,), namespace=methods, frozen=True)
    monkeypatch.setitem(saved.OPERATORS, "Softmax", (renamed, saved.OPERATORS["Softmax"][1]))
    saved._fields.cache_clear()
    request.addfinalizer(saved._fields.cache_clear)
    model = saved.read(OPERATORS)
    assert renamed(1, True) in [node.op for node in model.graph.nodes]
    (node,) = (node for node in nodes_in(saved.to_bytes(model)) if node["operator"] == "Softmax")
    assert node["attributes"] == {"axis": 1, "log": True}


def test_saving_again_keeps_every_name_and_attribute():
    old, new = nodes_in(OPERATORS.read_bytes()), nodes_in(saved.to_bytes(saved.read(OPERATORS)))
    for before, after in zip(old, new, strict=True):
        assert before.pop("attributes").items() <= after.pop("attributes").items()
        assert before == after


def assert_recorded(case, outputs):
    assert len(outputs) == sum(name.startswith(f"{case} y") for name in RESULTS)
    for number, y in enumerate(outputs):
        assert y.dtype == RESULTS[f"{case} y{number}"].dtype
        assert_close(y, RESULTS[f"{case} y{number}"], 1e-5)


def test_every_operator_gives_its_recorded_result():
    assert_recorded("low", sw.load(OPERATORS)(RESULTS["low x"]))


def test_other_sizes_take_the_other_branch():
    assert_recorded("high", run(saved.read(OPERATORS), RESULTS["high x"]))
    with pytest.raises(sw.UnsupportedError, match="it is too high"):
        sw.load(OPERATORS)(np.zeros((1, 4, 9, 6), np.float32))


def test_nested_outputs():
    for outputs in (sw.load(SAMPLES / "nested.safetensors")(X), unpickled("outputs")):
        np.testing.assert_array_equal(outputs.scores, np.maximum(X, 0))
        np.testing.assert_array_equal(outputs.extras["parts"], [X + 1, X * 2])


def test_a_model_and_its_ports():
    model = unpickled("model")
    assert model.threads == 3 and model.inputs == unpickled("ports")
    assert_close(model(X), Y)


def test_options():
    options = unpickled("options")
    assert_whole(options)
    assert options == type(options)(threads=2, precision="bfloat16", winograd=False)


def test_a_report():
    report, old = unpickled("report"), json.loads((SAMPLES / "report.json").read_text())
    assert isinstance(report, sw.Report)
    assert_whole(report)
    new = json.loads(report.to_json())
    for before, after in zip(old.pop("calls"), new.pop("calls"), strict=True):
        assert before.items() <= after.items()
    assert old.items() <= new.items()
    assert all(call.kernel in report.table(True) for call in report.calls)


def test_errors():
    kinds = (sw.Error, sw.ModelError, sw.UnsupportedError, sw.InputError, sw.ResourceError)
    expected = [(kind, "why") for kind in (*kinds, sw.Cancelled)]
    assert [(type(error), str(error)) for error in unpickled("errors")] == expected


@needs_monai
def test_the_monai_inferer():
    pytest.importorskip("monai.inferers")
    labels = unpickled("inferer")(torch.from_numpy(X), torch.nn.ReLU().eval())
    np.testing.assert_array_equal(labels, RESULTS["labels"])


@pytest.mark.parametrize("name", ["to_layout", "optimize_layout", "hooked_layout"])
def test_a_module_in_a_chosen_layout(name):
    net = unpickled(name)
    assert_whole(net[0]._conv_forward)
    assert_close(net(torch.from_numpy(X)).detach().numpy(), Y)


def test_an_audit():
    assert_whole(audit := unpickled("audit"))
    assert str(audit) == RESULTS["audit"]
