"""What format version 2 added: a recipe, folds and metadata."""

import json
import pickle
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import stridewise as sw
from graph_tools import parse
from harness import assert_close, noise
from scans.volume_tools import tiny_net
from stridewise.base.recipe import Intensities, Recipe, Splines
from stridewise.formats import folds, saved, tensor_file

SAMPLES = Path(__file__).with_name("samples")
PATCH = (6, 5, 19)
RECIPE = Recipe(
    channels=1, modalities=("CT",), ending=".nii.gz", orient="RAS", axes=(2, 1, 0), crop=True,
    intensities=(Intensities(clip=(-300, 400), mean=40, std=120),), spacing=(3, 1.5, 1.5),
    scan_splines=Splines(1, 1, None), patch=PATCH, overlap=(0.25,), mirror=(0, 2),
    labels={0: "background", 1: "Milz", 2: "肾"},
)  # fmt: skip


def two_folds():
    nets = {f"fold_{seed}": tiny_net(seed=seed, patch=PATCH) for seed in (0, 1)}
    parts = {name: net.executable.imported for name, net in nets.items()}
    return folds.joined(parts, RECIPE), list(nets.values())


def description_of(content):
    return json.loads(tensor_file.decode(content)[1][saved.METADATA_KEY])


def test_folds_and_their_recipe_are_saved_and_pickled(tmp_path):
    (imported, nets), x = two_folds(), noise(1, 1, *PATCH)
    saved.write(imported, tmp_path / "net")
    loaded = sw.load(tmp_path / "net")
    for model in (loaded, sw.compile(tmp_path / "net"), pickle.loads(pickle.dumps(loaded))):
        assert model.recipe == replace(RECIPE, folds=("fold_0", "fold_1"))
        assert_close(model(x), (nets[0](x) + nets[1](x)) / 2)
        for fold, net in zip(model.folds, nets, strict=True):
            assert_close(fold(x), net(x))
    assert_close(loaded.run({"x": x}, ["fold_1"])["fold_1"], nets[1](x))
    assert len(description_of(saved.to_bytes(loaded.folds[1].executable.imported))["nodes"]) == 3


def test_metadata_is_kept(tmp_path):
    source = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    onnx.helper.set_model_props(source, {"characters": "a\nß", "": ""})
    onnx.save(source, tmp_path / "net.onnx")
    sw.compile(source).save(tmp_path / "net")
    fresh, cached = (sw.compile(tmp_path / "net.onnx") for _ in range(2))
    for model in (fresh, cached, sw.load(tmp_path / "net"), pickle.loads(pickle.dumps(fresh))):
        model.metadata.clear()
        assert (model.metadata, model.recipe) == ({"characters": "a\nß", "": ""}, None)


def test_old_files_and_pickles_have_neither_and_stay_version_1():
    old = pickle.loads((SAMPLES / "92bfeca" / "model.pickle").read_bytes())
    for model in (old, sw.load(SAMPLES / "version1.safetensors")):
        assert (model.recipe, model.metadata, model.folds) == (None, {}, (model,))
        assert description_of(saved.to_bytes(model.executable.imported))["version"] == 1


def edited(**changes):
    content = saved.to_bytes(two_folds()[0])
    description = description_of(content)
    del description["checksum"]
    description["recipe"] |= changes
    tensors, _ = tensor_file.decode(content)
    return b"".join(tensor_file.encode(tensors, {saved.METADATA_KEY: json.dumps(description)}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"spacing": [0, 1, 1]}, "spacing is"),
        ({"spacing": [np.nan, 1, 1]}, "spacing is"),
        ({"spacing": "3x3x3"}, "in spacing, expected"),
        ({"patch": [10**6] * 3}, "too large"),
        ({"axes": [0, 0, 1]}, "in some order"),
        ({"mirror": [0] * 99}, "each once"),
        ({"ending": ".nii/../../x"}, "ending is"),
        ({"folds": ["fold_0", "fold_9"]}, 'no fold "fold_9"'),
        ({"labels": {"one": "spleen"}}, "in labels"),
        ({"intensities": [{"normalize": "eval"}]}, "normalize is 'eval'"),
        ({"intensities": [{"mean": 10**400}]}, "too large"),
        ({"postprocess": "x"}, "'postprocess', which this release does not know"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, changes, cause):
    (tmp_path / "net").write_bytes(edited(**changes))
    with pytest.raises(sw.ModelError, match=f"net.*its recipe is damaged: .*{cause}"):
        sw.load(tmp_path / "net")


@pytest.mark.parametrize("name", [field.name for field in fields(Recipe)])
def test_any_value_in_a_recipe_is_taken_whole_or_refused(name):
    for value in (None, -1, 1e999, "x", [], [-1], [[]], [None], {}, {"1": 1}, [{}], [1, 2]):
        try:
            recipe = saved.from_bytes(edited(**{name: value})).recipe
        except sw.ModelError as error:
            assert "its recipe is damaged" in str(error)
        else:
            if "{}" not in repr(value):  # which stands for the defaults
                assert json.loads(json.dumps(asdict(recipe)[name])) == value
