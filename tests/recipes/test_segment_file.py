"""Any model with a recipe that options made, through `convert`, `segment` and `segment_file`."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from skimage.transform import resize

import stridewise as sw
from harness import assert_close
from scans.scan_files import AFFINE, PATCH, SCAN, labels_of, load, save
from scans.scan_writers import turned, write_dicom, write_scan
from scans.volume_tools import assert_labels_follow, tiny_net
from stridewise.base.recipe import Intensities, Recipe
from stridewise.formats import saved
from stridewise.recipes.overriding import Overrides
from stridewise.volumes.pipeline import predicting
from stridewise.volumes.resampling import interpolation

pytestmark = pytest.mark.filterwarnings("ignore:The recipe has no orientation")


@pytest.fixture(autouse=True)
def files(stridewise):
    tiny_net(patch=PATCH).save("net")
    save("scan.nii")  # of 1x3x2 mm


def resampled_logits(volume, shape):
    options = {"mode": "edge", "anti_aliasing": False}
    logits = labels_of(resize(volume.astype(float), shape, 3, **options), output="logits")
    return np.stack([resize(each.astype(float), volume.shape, 1, **options) for each in logits])


def test_a_scan_is_resampled_and_the_logits_are_brought_back(stridewise, monkeypatch):
    monkeypatch.setattr(interpolation, "_LARGEST_PIECE_BYTES", 5000)
    expected = resampled_logits(SCAN, (12, 12, 20))
    stridewise("convert net a.safetensors --spacing 0.75x2x2.5")
    stridewise("segment a.safetensors scan.nii out.zarr --output logits")
    assert_close(zarr.open("out.zarr")[:], expected, 1e-5)
    stridewise("segment a.safetensors scan.nii out.nii")
    assert_labels_follow(load("out.nii"), expected)

    np.save("scan.npy", SCAN)
    assert "--scan-spacing" in stridewise("segment a.safetensors scan.npy out.npy", 1)
    stridewise("segment a.safetensors scan.npy out.npy --scan-spacing 1x3x2")
    np.testing.assert_array_equal(np.load("out.npy"), load("out.nii"))
    stridewise("segment a.safetensors scan.npy out.npy --spacing none")
    np.testing.assert_array_equal(np.load("out.npy"), labels_of(SCAN))


def test_a_large_scan_is_read_again_to_be_measured(stridewise, monkeypatch):
    def meddle(*arguments):
        save("scan.nii.gz", -SCAN)
        return segment(*arguments)

    save("scan.nii.gz")
    line = "segment net scan.nii.gz out.nii --spacing 0.75x2x2.5 --measurements"
    stridewise(f"{line} held.csv")
    monkeypatch.setattr(predicting, "_WORTH_FREEING_BYTES", 0)
    stridewise(f"{line} freed.csv --preview")
    assert Path("freed.csv").read_bytes() == Path("held.csv").read_bytes()
    segment = predicting.RecipePipeline.segment
    monkeypatch.setattr(predicting.RecipePipeline, "segment", meddle)
    assert "changed while it was in use" in stridewise(f"{line} changed.csv", 1)


def test_a_converted_ensemble_needs_no_options(stridewise):
    other = tiny_net(seed=1)  # Its sizes are free.
    other.save("other")
    options = "--ensemble other --clip -20 30 --mean 4 --std 8 --mirror 2 --overlap 0.2"
    stridewise(f"convert net a.safetensors {options} --labels 'air, fat,bone'")
    nets, volume = [tiny_net(patch=PATCH), other], (SCAN.clip(-20, 30) - 4) / 8
    model = sw.load("a.safetensors")
    assert model.recipe.labels == {0: "air", 1: "fat", 2: "bone"}
    assert sw.segment_file(model, "scan.nii", "out") == [Path("out/scan.nii")]
    expected = labels_of(volume, nets, mirror=[2], overlap=0.2)
    np.testing.assert_array_equal(load("out/scan.nii"), expected)
    sw.segment_file("a.safetensors", "scan.nii", "b.nii", std=2, mirror=(), folds=[1])
    np.testing.assert_array_equal(load("b.nii"), labels_of(volume * 4, other, overlap=0.2))

    assert "clip -20 30, mean 4, std 8" in stridewise("explain a.safetensors")
    assert json.loads(stridewise("explain a.safetensors --json"))["recipe"]["mirror"] == [2]
    np.save("x.npy", x := volume[None, None, :6, :5, :19].astype(np.float32))
    stridewise("run a.safetensors x.npy -o y.npy")
    assert_close(np.load("y.npy"), (nets[0](x) + other(x)) / 2)
    stridewise("convert other b.safetensors --patch 6x5x19")
    assert "6x5x19" in stridewise("explain b.safetensors")
    printed = stridewise("segment a.safetensors scan.nii c.nii --ensemble b.safetensors", 1)
    assert "differ in intensities, overlap, mirror" in printed


def test_settled_windows_are_skipped_and_counted(stridewise):
    printed = stridewise("segment net scan.nii out.nii --mirror 0,1 --skip-settled")
    count = sw.PassCount()
    expected = labels_of(SCAN, mirror=(0, 1), skip_settled=True, pass_count=count)
    np.testing.assert_array_equal(load("out.nii"), expected)
    assert count.run and str(count) in printed


def test_a_denoiser_writes_its_image_and_has_no_labels_to_settle(stridewise):
    net = tiny_net(classes=1, patch=PATCH)
    net.save("denoiser")
    stridewise("convert denoiser a.safetensors --output logits")
    stridewise("segment a.safetensors scan.nii out.nii")
    assert_close(load("out.nii"), labels_of(SCAN, net, output="logits")[0])
    printed = stridewise("segment a.safetensors scan.nii out.nii --skip-settled", 1)
    assert "told by their labels" in printed and "failed" not in printed


def test_modalities_and_a_previous_stage_in_any_format_and_orientation(stridewise):
    recipe = Recipe(
        channels=2, modalities=("T1", "T2"), ending=".nii.gz", previous_stage="coarse",
        previous_labels=(1,), orient="PSR", patch=PATCH,
    )  # fmt: skip
    net, mask = tiny_net(channels=3), (SCAN > 0).astype(np.uint8)
    saved.write(replace(net.executable.imported, recipe=recipe), "cascade")
    os.mkdir("in"), os.mkdir("coarse")
    write_dicom(Path("in/a_0000"), *turned(SCAN, AFFINE, "LPS"))
    write_dicom(Path("in/a_0001"), *turned(-SCAN, AFFINE, "LPS"))
    write_scan(Path("in/b_0000.nrrd"), *turned(SCAN, AFFINE, "ILA"))
    write_scan(Path("in/b_0001.nrrd"), *turned(-SCAN, AFFINE, "RAS"))
    expected = turned(labels_of(np.stack([SCAN, -SCAN, mask]), net), AFFINE, "RAS")[0]
    for case in "ab":
        save(f"coarse/{case}.nii.gz", mask)
    stridewise("segment cascade in out --previous-stage coarse")
    for case in "ab":
        result = nibabel.as_closest_canonical(nibabel.load(f"out/{case}.nii.gz"))
        np.testing.assert_array_equal(result.dataobj, expected)


def test_each_frame_of_flat_images_is_resampled(stridewise):
    tiny_net(2).save("flat")
    frames = np.stack([SCAN[0], SCAN[1]])
    sizes = {"axes": "TYX", "PhysicalSizeY": 2.0, "PhysicalSizeX": 1.0}  # in micrometres
    tifffile.imwrite("a.ome.tif", frames, metadata=sizes)
    stridewise("segment flat a.ome.tif out.npy --patch 6x5 --spacing 0.001x0.001")
    options = {"mode": "edge", "anti_aliasing": False}
    for frame, labels in zip(frames, np.load("out.npy").reshape(frames.shape), strict=True):
        image = resize(frame.astype(float), (16, 25), 3, **options)[None]
        logits = sw.segment(tiny_net(2), image, patch=(6, 5), output="logits").astype(float)
        assert_labels_follow(labels, resize(logits, (3, 8, 25), 1, **options))


def test_a_threshold_and_percentiles_reach_the_steps(stridewise):
    options = "--normalize percentile --percentiles 10 80 --saturate --threshold 0.9"
    stridewise(f"segment net scan.nii out.nii {options}")
    low, high = np.percentile(SCAN, (10, 80))
    volume = ((SCAN - low) / (high - low)).clip(0, 1)
    expected = labels_of(volume, threshold=0.9)
    np.testing.assert_array_equal(load("out.nii"), expected)
    assert (expected != labels_of(volume)).any()


@pytest.mark.parametrize("ending", [".nii.gz", ".npy", ".nrrd", ".tif"])
def test_measurements_are_whole_after_a_resume(stridewise, ending):
    os.mkdir("in")
    save("in/a.nii"), save("in/b.nii", -SCAN)
    line = f"segment net in out --orient RAS --labels air,=fat,bone --format {ending}"
    stridewise(f"{line} --measurements whole.csv")
    os.remove(f"out/b{ending}")
    assert "Skipping 1 of 2" in stridewise(f"{line} --measurements resumed.csv --resume")
    assert Path("resumed.csv").read_bytes() == Path("whole.csv").read_bytes()
    stridewise("segment net in/a.nii a.nii --orient RAS")
    _, first, *others = Path("whole.csv").read_text().splitlines()
    is_fat = load("a.nii") == 1
    assert first.split(",")[:4] == ["a.nii", "1", "'=fat", str(is_fat.sum())] and len(others) == 3
    numbers = [float(each) for each in first.split(",")[4:]]
    assert numbers == pytest.approx([is_fat.sum() * 6 / 1000, SCAN[is_fat].mean()])


def test_a_result_on_another_grid_is_neither_measured_nor_replaced(stridewise):
    nibabel.Nifti1Image(labels_of(SCAN), np.eye(4)).to_filename("out.nii")
    printed = stridewise("segment net scan.nii out.nii --resume --measurements a.csv", 1)
    assert "not on the scan's grid" in printed
    np.testing.assert_array_equal(nibabel.load("out.nii").affine, np.eye(4))


def test_from_python_the_good_scans_are_done_before_the_error():
    os.mkdir("in")
    save("in/b.nii"), Path("in/a.nii").write_text("no scan"), Path("in/c.xyz").touch()
    reports = []
    with (
        pytest.warns(RuntimeWarning, match="c.xyz is skipped"),
        pytest.raises(sw.InputError, match="1 of 2 scans.*\na.nii: It is not a NIfTI"),
    ):
        sw.segment_file("net", "in", "out", progress=lambda *counts: reports.append(counts))
    assert os.listdir("out") == ["b.nii"] and reports[-1] == (2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spaceing": 1}, "Did you mean spacing"),
        ({"patch": (6.5, 5, 19)}, "whole numbers"),
        ({"labels": 3}, "list of names"),
        ({"resume": "no"}, "True or False"),
        ({"threads": 1}, "compiled already"),
        ({"ensemble": 3}, "a Model or a path"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.segment_file(tiny_net(patch=PATCH), "scan.nii", "out.nii", **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("old.safetensors old.safetensors", "would replace the model's file"),
        ("net scan.nii", "ends in .safetensors"),
        ("net a.safetensors --patch 8x8x8", "The model takes"),
        ("net a.safetensors --regions 1,2", "for each of the model's 3 outputs"),
    ],
)
def test_what_could_not_run_is_not_converted(stridewise, line, message):
    os.link("net", "old.safetensors")
    assert message in stridewise(f"convert {line}", 1)
    assert sorted(os.listdir()) == ["net", "old.safetensors", "scan.nii"]


def test_a_folder_that_cannot_be_converted_says_why(stridewise, monkeypatch):
    for name in ("2d", "3d"):
        Path("results/Liver", name).mkdir(parents=True)
        Path("results/Liver", name, "plans.json").touch()
    assert "several trained models" in stridewise("convert results a.safetensors", 1)
    monkeypatch.setitem(sys.modules, "nnunetv2", None)
    assert "extra nnunet" in stridewise("convert results/Liver/2d a.safetensors", 1)


def test_a_command_line_takes_steps_out_of_a_recipe(stridewise):
    stridewise("convert net plain.safetensors")
    stridewise("convert net a.safetensors --clip -1 1 --nan -5 --threshold 0.9 --mean 3 --mirror 0")
    full = sw.load("a.safetensors").recipe
    assert (full.intensities, full.threshold) == ((Intensities(clip=(-1, 1), nan=-5, mean=3),), 0.9)

    undoing = "--no-clip --nan none --threshold none --normalize none --no-mirror"
    stridewise(f"convert a.safetensors b.safetensors {undoing}")
    assert sw.load("b.safetensors").recipe == sw.load("plain.safetensors").recipe
    stridewise(f"segment a.safetensors scan.nii out.nii {undoing}")
    np.testing.assert_array_equal(load("out.nii"), labels_of(SCAN))
    assert "not both" in stridewise("segment net scan.nii out.nii --clip 0 1 --no-clip", 1)


def test_one_way_to_normalise_replaces_another():
    ct, mr = Intensities(clip=(0, 9), mean=1, std=2), Intensities("masked")
    recipe = Recipe(channels=2, intensities=(ct, mr))

    def rules(**options):
        return Overrides(options).applied(recipe).intensities

    assert rules(normalize="minmax") == (Intensities("minmax", (0, 9)), Intensities("minmax"))
    assert rules(mean="5,6", clip="none") == (Intensities(mean=5, std=2), Intensities(mean=6))
    assert rules(nan=0)[1] == Intensities("masked", nan=0)
