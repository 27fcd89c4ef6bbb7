"""The adapters of nnU-Net, TotalSegmentator and HD-BET, against the tools as they come."""

import functools
import gc
import os
import socket
import subprocess
import sys
import weakref
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.label_handling.label_handling import LabelManager

import stridewise as sw
from scans.nnunet_tools import (
    SPACING,
    assert_same_labels,
    read_scan,
    scan,
    stock_prediction,
    tiny_results,
    without_processes,
    write_scan,
)
from stridewise.nnunet import inference, predictor
from versions import needs_torchscript
from workloads import tools
from workloads.nnunet_folders import accumulating_in_float32, opened

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TINY = {"patch": (8, 12, 16), "widths": (4, 8), "convolutions": 1}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("went online"))
    without_processes(monkeypatch, tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def results(tmp_path):
    write_scan(tmp_path / "in" / "a_0000.nii.gz", scan()[0])
    return tiny_results(tmp_path / "results")


def command(*words, **environment):
    """Runs a command under `exec`, and gives its standard error."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    whole = [sys.executable, "-m", "stridewise", "exec", *words]
    result = subprocess.run(whole, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stderr


def labels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_a_predictor_runs_here_and_says_nothing_that_stock_would_not(results, capsys):
    Path("in/labels.nii.gz").touch()
    checkpoint = results / "fold_0" / "checkpoint_final.pth"
    content = torch.load(checkpoint, weights_only=False)
    torch.save(content | {"more than numbers": Fraction(1, 3)}, checkpoint)
    with sw.accelerated() as report:
        ours = opened(nnUNetPredictor, results)
        ours.predict_from_files("in", "out")
    assert_same_labels(read_scan("out/a.nii.gz"), stock_prediction(results, scan())[0])
    assert (report.ran, report.left) == ({"nnU-Net": {"scans": 1, "passes": 64}}, [])
    assert "done with a\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "name", "what"),
    [
        (predictor.results, "load", "nnU-Net"),
        (predictor.arguments, "check_results", "nnU-Net"),
        (predictor, "preprocess_files", "nnU-Net's preprocessing"),
        (inference, "compile_folds", "nnU-Net"),
    ],
)
def test_whatever_fails_is_left_to_nnunet(results, monkeypatch, module, name, what):
    monkeypatch.setattr(module, name, lambda *_, **__: 1 / 0)
    with sw.accelerated() as report, accumulating_in_float32():
        opened(nnUNetPredictor, results, use_mirroring=False).predict_from_files("in", "out")
    expected, _ = stock_prediction(results, scan(), use_mirroring=False)
    assert_same_labels(read_scan("out/a.nii.gz"), expected)
    assert (what, "ZeroDivisionError: division by zero") in report.left


def test_a_users_patch_still_runs(results, monkeypatch):
    expected, _ = stock_prediction(results, scan(), use_mirroring=False)
    original = nnUNetPredictor.predict_single_npy_array
    monkeypatch.setattr(nnUNetPredictor, original.__name__, lambda *given: original(*given) + 1)
    with sw.accelerated() as report:
        ours = opened(nnUNetPredictor, results, use_mirroring=False)
        found = ours.predict_single_npy_array(scan(), {"spacing": SPACING})
    assert_same_labels(found, expected + 1)
    assert report.ran["nnU-Net"]["scans"] == 1 and "patched" in report.left[0][1]


def test_a_patched_step_that_ours_would_go_round_still_runs(results, monkeypatch):
    original = LabelManager.convert_logits_to_segmentation
    sevens = functools.wraps(original)(lambda *given: original(*given) * 0 + 7)
    monkeypatch.setattr(LabelManager, original.__name__, sevens)
    with sw.accelerated() as report:
        ours = opened(nnUNetPredictor, results, use_mirroring=False)
        assert ours.predict_single_npy_array(scan(), {"spacing": SPACING}).max() == 7
    assert ("nnU-Net", "Its convert_logits_to_segmentation has been patched.") in report.left


@pytest.mark.parametrize("regions", [False, True])
def test_settled_windows_are_skipped_and_counted(tmp_path, regions):
    folder = tiny_results(tmp_path / "sure", regions=regions)
    with sw.accelerated(skip_settled=True) as report:
        ours = opened(nnUNetPredictor, folder)
        ours.list_of_parameters[0]["decoder.seg_layers.0.bias"][:] = torch.eye(6)[2] * 200 - 100
        found = ours.predict_single_npy_array(scan(), {"spacing": SPACING})
    assert found.max() == (4 if regions else 2)
    assert report.ran == {"nnU-Net": {"scans": 1, "passes": 8, "skipped passes": 56}}


def test_a_dropped_predictor_is_freed_before_the_next_model_loads(results):
    with sw.accelerated():
        first = opened(nnUNetPredictor, results)
        first.cycle, dropped = first, weakref.ref(first)
        gc.collect()  # It is old now, so that no ordinary collection comes to it soon.
        del first
        nnUNetPredictor(device=torch.device("cpu"))
    assert dropped() is None


def test_a_gpu_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # nnU-Net sets it
    monkeypatch.setattr("stridewise.nnunet.accelerating.accelerator_type", lambda: "cuda")
    with sw.accelerated() as report:
        assert type(nnUNetPredictor()) is nnUNetPredictor
    assert report.left == [("nnU-Net", "It runs on the GPU.")]


@pytest.fixture
def totalsegmentator(tmp_path, monkeypatch):
    api = pytest.importorskip("totalsegmentator.python_api")
    for name, value in tools.totalsegmentator_home(tmp_path, [tools.FAST], **TINY).items():
        monkeypatch.setenv(name, value)
    image = nibabel.Nifti1Image(scan((24, 30, 36))[0].astype(np.int16), np.diag([-2, 2, 1.5, 1]))
    nibabel.save(image, "ct.nii.gz")

    def segment(output, **options):
        with accumulating_in_float32():
            api.totalsegmentator("ct.nii.gz", output, fast=True, device="cpu", **options)

    return segment


@needs_torchscript  # Stock nnU-Net imports timm to find this trainer, and timm needs it.
def test_totalsegmentators_command_writes_the_same_files_without_its_training_imports(
    totalsegmentator,
):
    totalsegmentator("theirs", nr_thr_saving=1)
    words = ["TotalSegmentator", "-i", "ct.nii.gz", "-o", "ours", "--fast", "-d", "cpu"]
    log = command(*words, PYTHONPROFILEIMPORTTIME="1")
    names = sorted(os.listdir("theirs"))
    assert sorted(os.listdir("ours")) == names and len(names) == 117
    ours, theirs = (np.stack([labels(Path(side, n)) for n in names]) for side in ("ours", "theirs"))
    assert theirs.any() and np.count_nonzero(ours != theirs) <= theirs[0].size // 1000
    assert nibabel.load(f"ours/{names[0]}").header == nibabel.load(f"theirs/{names[0]}").header
    assert log.splitlines()[-3:] == [
        "Stridewise ran TotalSegmentator's resampling: 2 volumes.",
        "Stridewise ran nnU-Net: 1 scan, 6 passes.",
        "Stridewise ran TotalSegmentator's saving: 117 masks.",
    ]
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "torch" in imported
    if version("nnunetv2") >= "2.8":  # An older one imports some of these from other places.
        assert not imported & {"matplotlib", "pandas", "sklearn", "scipy.stats"}


@needs_torchscript
@pytest.mark.parametrize(
    ("option", "left"),
    [
        ({"resampling_order": 3}, "TotalSegmentator's resampling"),
        ({"higher_order_resampling": True}, "the steps around nnU-Net's network"),
    ],
)
def test_totalsegmentators_other_resamplings_stay_its_own(totalsegmentator, option, left):
    totalsegmentator("theirs.nii.gz", ml=True, **option)
    with sw.accelerated() as report:
        totalsegmentator("ours.nii.gz", ml=True, **option)
    assert_same_labels(labels("ours.nii.gz"), labels("theirs.nii.gz"))
    assert report.ran["nnU-Net"]["scans"] == 1 and [what for what, _ in report.left] == [left]


@pytest.mark.long
def test_nnunets_command(results):
    words = ["-i", "in", "-o", "out", "-m", str(results), "-f", "0", "-device", "cpu"]
    log = command("nnUNetv2_predict_from_modelfolder", *words)
    assert log.endswith("Stridewise ran nnU-Net: 1 scan, 64 passes.\n")
    assert_same_labels(read_scan("out/a.nii.gz"), stock_prediction(results, scan())[0])


@pytest.mark.long
def test_hd_bets_command(tmp_path):
    pytest.importorskip("HD_BET")
    home = tools.hd_bet_home(tmp_path, spacing=(2.0, 1.5, 1.5), **TINY)
    write_scan(tmp_path / "t1.nii.gz", scan()[0])
    log = command("hd-bet", "-i", "t1.nii.gz", "-o", "brain.nii.gz", "-device", "cpu", **home)
    assert log.endswith("Stridewise ran nnU-Net: 1 scan, 64 passes.\n")
    mask, _ = stock_prediction(tmp_path / "hd-bet_params" / "release_2.0.0", scan(), folds="all")
    assert 0 < mask.mean() < 1
    assert np.count_nonzero(read_scan("brain.nii.gz") != scan()[0] * mask) <= 2
