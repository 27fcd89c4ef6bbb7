import sys
from pathlib import Path

import pytest

from scans.phantoms import LABELS, UPRIGHT, VOXELS, opened, write_result
from scans.scan_writers import write_dicom, write_scan
from stridewise import InputError, UnsupportedError
from stridewise.volumes.scans import find_scans, open_scan, pair_with_results

THIN = VOXELS[..., :2]


def results(input, output, **options):
    pairs = pair_with_results(Path(input), Path(output), **options)
    return {source.name: result.as_posix() for source, result in pairs}


def touch(*names):
    Path("in").mkdir(exist_ok=True)
    for name in names:
        Path("in", name).touch()


def test_a_dicom_folder_is_one_scan(monkeypatch):
    slices = write_dicom("in", THIN, UPRIGHT)
    touch("thumbnail.jpg", "notes.txt")
    assert results("in", "out") == {"in": "out/in.nii.gz"}
    assert results("in", "out", ending="SEG.nrrd") == {"in": "out/in.seg.nrrd"}
    touch("earlier.nii.gz")
    assert results("in", "in/new.nii") == {"in": "in/new.nii"}
    assert set(find_scans(Path("in"))[1].files) == {Path("in"), *slices}
    monkeypatch.chdir("in")
    assert results(".", "../out.mha") == {"in": "../out.mha"}


def test_dicom_folders_are_found_at_any_depth():
    write_dicom("in/anna/study/ct", THIN, UPRIGHT)
    Path("in/anna/rt").mkdir()
    write_result(opened("in/anna/study/ct"), "in/anna/rt/a.rtstruct.dcm", LABELS[..., :2])
    assert results("in", "a.nii") == {"anna_study_ct": "a.nii"}
    write_dicom("in/1.2.3", THIN, UPRIGHT, SeriesNumber=5)
    assert [*results("in", "out").values()] == ["out/1.2.3.nii.gz", "out/anna_study_ct.nii.gz"]
    with pytest.raises(InputError, match="or one scan: 1.2.3, anna_study_ct"):
        results("in", "a.nii")
    assert results("in", "a.nii", series="5") == {"1.2.3": "a.nii"}
    with pytest.raises(InputError, match='No series in in matches.* series 5 \\("", CT, 2 images'):
        results("in", "out", series="9")


def test_each_series_can_be_a_scan():
    write_dicom("in", THIN, UPRIGHT)
    write_dicom("in", VOXELS, UPRIGHT, SeriesNumber=3)
    found = find_scans(Path("in"), "all")
    assert {each.name: open_scan(each).shape[2] for each in found} == {"in_2": 2, "in_3": 7}


def test_a_damaged_folder_does_not_stop_the_search():
    write_dicom("in/good", THIN, UPRIGHT)
    (bad, _) = write_dicom("in/bad", THIN, UPRIGHT)
    bad.write_bytes(bad.read_bytes()[:200])
    for series in (None, "2"):
        assert list(results("in", "out", series=series)) == ["bad", "good"]


def test_results_follow_their_scans():
    touch("a.JPG", "b.png", "c.ome.tif")
    assert [*results("in", "o").values()] == ["o/a.png", "o/b.png", "o/c.ome.tif"]
    assert [*results("in", "o", floats=True).values()] == ["o/a.tif", "o/b.tif", "o/c.ome.tif"]
    touch("d.NII.GZ", "e.mhd", "f.nhdr")
    assert [*results("in", "o").values()] == ["o/c.ome.tif", "o/d.NII.GZ", "o/e.mha", "o/f.nrrd"]


@pytest.mark.parametrize(("name", "part"), [("a.mhd", "a.zraw"), ("a.nhdr", "a.raw.gz")])
def test_files_that_a_header_names_are_inputs(name, part):
    assert find_scans(write_scan(name, THIN, UPRIGHT))[0].files == (Path(name), Path(part))
    Path(part).unlink()
    with pytest.raises(InputError, match=f"voxels are missing: there is no file {part}"):
        opened(name)


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("b.mhd", {}, "must be a folder, or end in"),
        ("b.h5", {}, "must be a folder, or end in"),
        ("b.png", {"floats": True}, "only labels"),
        ("b", {"ending": "jpg"}, "--format is 'jpg'"),
        ("b.nii", {"ending": "nrrd"}, "Leave it out"),
    ],
)
def test_outputs_that_cannot_be_written(output, options, message):
    touch("a.nii")
    with pytest.raises(InputError, match=message):
        results("in/a.nii", output, **options)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("ct", "pydicom", "dicom"), ("a.mha", "SimpleITK", "itk"), ("a.nrrd", "nrrd", "volumes")],
)
def test_a_missing_library_names_its_extra(name, module, extra, monkeypatch):
    write_scan(name, THIN, UPRIGHT)
    monkeypatch.setitem(sys.modules, module, None)
    (source,) = find_scans(Path())
    with pytest.raises(UnsupportedError, match=f"extra {extra}"):
        open_scan(source)
