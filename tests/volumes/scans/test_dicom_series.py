import copy
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from scans.phantoms import LABELS, OBLIQUE, UPRIGHT, VOXELS, assert_is_phantom, opened, write_result
from scans.scan_writers import ENCODERS, ct_slices, enhanced, read_itk, save_dicom, write_dicom
from stridewise import InputError

SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    *ENCODERS,
]


def test_a_series_beside_other_files_is_read_as_itk_reads_it():
    write_dicom("ct", VOXELS, OBLIQUE)
    voxels, affine = read_itk("ct")
    for name in ("README", "notes.txt", "._IM1", "viewer.exe"):
        Path("ct", name).write_text("no slice")
    scan = opened("ct")
    np.testing.assert_array_equal(scan.volumes[0][0], voxels)
    np.testing.assert_allclose(scan.affine, affine, atol=1e-4)
    for name in ("ct/labels.dcm", "ct/labels.rtstruct.dcm"):
        write_result(scan, name, LABELS)
    assert_is_phantom(opened("ct"))


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_transfer_syntaxes(syntax):
    write_dicom("ct", VOXELS, OBLIQUE, syntax, intercept=0)  # which leaves negative pixels
    assert_is_phantom(opened("ct"))


def test_files_without_a_preamble():
    for path in write_dicom("ct", VOXELS, OBLIQUE, uid.ImplicitVRLittleEndian):
        dataset = pydicom.dcmread(path)
        dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
        dataset.save_as(path, implicit_vr=True)
    assert_is_phantom(opened("ct"))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
@pytest.mark.parametrize("is_enhanced", [False, True])
def test_each_slice_has_its_own_scaling(is_enhanced, syntax):
    slices = ct_slices(VOXELS, OBLIQUE)
    slices[3] = ct_slices(VOXELS * 4, OBLIQUE, 0, SeriesInstanceUID=slices[0].SeriesInstanceUID)[3]
    slices[3].RescaleSlope = 0.25
    slices = [slices[at] for at in (4, 0, 6, 3, 2, 5, 1)]
    paths = save_dicom("ct", [enhanced(slices)] if is_enhanced else slices, syntax)
    assert_is_phantom(opened(paths[0] if is_enhanced else "ct"))


def test_spacing_comes_from_the_positions():
    write_dicom("ct", VOXELS, OBLIQUE, SliceThickness=5, SpacingBetweenSlices=-7)
    assert_is_phantom(opened("ct"))


def test_rounded_positions_are_no_tilt():
    slices = ct_slices(VOXELS, OBLIQUE)
    for each in slices:
        each.ImagePositionPatient = [round(value, 1) for value in each.ImagePositionPatient]
    save_dicom("ct", slices)
    assert not opened("ct").geometry.is_sheared


@pytest.mark.parametrize("name", ["b.nii", "b.nrrd", "b.mha", "b.mgz"])
def test_gantry_tilt_is_named_and_kept(name):
    tilted = UPRIGHT.copy()
    tilted[1, 2] = 2.5 * np.tan(np.radians(15))
    write_dicom("ct", VOXELS, tilted)
    with pytest.warns(RuntimeWarning, match="gantry tilt of 15.0°"):
        scan = opened("ct")
    assert_is_phantom(scan, tilted)
    assert scan.voxel_volume == pytest.approx(0.8 * 1.25 * 2.5)
    np.testing.assert_allclose(opened(write_result(scan, name, LABELS)).affine, tilted, atol=1e-4)


def test_several_series_are_listed_and_chosen():
    write_dicom("ct", VOXELS, OBLIQUE, SeriesDescription="Venous", SeriesInstanceUID="1.2.3")
    write_dicom("ct", VOXELS[..., :3], OBLIQUE, SeriesNumber=12, SeriesDescription="Venous thin")
    with pytest.raises(
        InputError, match=r'2 \("Venous", CT, 7 images\); series 12 \("Venous thin", CT, 3'
    ):
        opened("ct")
    for choice in ("2", "venous", "1.2.3"):
        assert_is_phantom(opened("ct", series=choice))
    assert opened("ct", series="THIN").shape == (12, 10, 3)
    with pytest.raises(InputError, match="no series '1', only series 2"):
        opened("ct", series="1")


@pytest.mark.parametrize("series", ["1.2.3", "1.2.4"])
def test_localizers_are_left_out(series):
    write_dicom("ct", VOXELS, OBLIQUE, SeriesInstanceUID="1.2.3")
    kind = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    write_dicom("ct", VOXELS[:5, :, :1], UPRIGHT, SeriesInstanceUID=series, ImageType=kind)
    with pytest.warns(RuntimeWarning, match="localizer"):
        assert_is_phantom(opened("ct"))


def test_copies_of_slices_are_left_out():
    for path in write_dicom("ct", VOXELS, OBLIQUE)[2:4]:
        shutil.copy(path, f"{path} (1)")
    with pytest.warns(RuntimeWarning, match="2 duplicate slices"):
        assert_is_phantom(opened("ct"))


def test_a_dynamic_series_is_frames_or_channels():
    for time in (10, 9):
        write_dicom(
            "ct", VOXELS + time, OBLIQUE, SeriesInstanceUID="1.2", TemporalPositionIdentifier=time
        )
    with pytest.warns(RuntimeWarning, match="2 volumes"):
        frames, channels = opened("ct"), opened("ct", channels=2)
    np.testing.assert_array_equal([each[0] for each in frames.volumes], [VOXELS + 9, VOXELS + 10])
    np.testing.assert_array_equal(channels.volumes[0], [VOXELS + 9, VOXELS + 10])


def moved(dataset, axis, distance):
    dataset.ImagePositionPatient[axis] += distance


def with_other_pixels(slices):
    slices.append(copy.deepcopy(slices[2]))
    slices[-1].PixelData = slices[3].PixelData


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda slices: slices.pop(3), "Slices are missing, 1 in all: .* 5 mm apart"),
        (lambda slices: moved(slices[6], 2, 1), "uneven, from 2.5 to 3.5 mm"),
        (lambda slices: moved(slices[2], 0, 1), "shifted sideways"),
        (with_other_pixels, "duplicate slices with different pixels, at 1 of its 7"),
        (
            lambda slices: slices[1].update({"PixelSpacing": [1, 1]}),
            "differ in pixel spacing: 1 of 7",
        ),
        (lambda slices: slices[1].update({"Rows": 5}), "differ in size"),
        (
            lambda slices: slices[1].update({"ImageOrientationPatient": [1, 0, 0, 0, 0, 1]}),
            "differ in orientation",
        ),
        (lambda slices: slices[6].pop("ImagePositionPatient"), "no valid ImagePositionPatient"),
        (lambda slices: [each.pop("ImagePositionPatient") for each in slices], "where they lie"),
        (lambda slices: [each.pop("PixelSpacing") for each in slices], "no valid PixelSpacing"),
        (lambda slices: slices[0].ImageType.append("MOSAIC"), "mosaic"),
        (lambda slices: slices[0].update({"NumberOfFrames": 10**9}), "claims 1,000,000,000 frames"),
    ],
)
def test_slices_that_make_no_grid_are_refused(spoil, message):
    spoil(slices := ct_slices(VOXELS, UPRIGHT))
    save_dicom("ct", slices)
    with pytest.raises(InputError, match=message):
        opened("ct")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_last_slice_is_not_lost_wherever_it_is_cut():
    last = write_dicom("ct", VOXELS[..., :3], OBLIQUE)[-1]
    content = last.read_bytes()
    for length in range(132, len(content), 17):
        last.write_bytes(content[:length])
        with pytest.raises(InputError, match=last.name):
            opened("ct")


def test_one_slice_suits_only_a_flat_model():
    path = write_dicom("ct", VOXELS, OBLIQUE)[2]
    np.testing.assert_array_equal(opened(path, rank=2).volumes[0][0], VOXELS[..., 2:3])
    with pytest.raises(InputError, match="single slice.*Pass the folder"):
        opened(path)


def picture(pixels, interpretation, bits):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, interpretation, bits)
    return dataset


def test_an_x_ray_with_white_as_zero_is_inverted():
    pixels = np.arange(20, dtype=np.uint16).reshape(4, 5)
    scan = opened(save_dicom("x", [picture(pixels, "MONOCHROME1", 12)])[0], rank=2)
    np.testing.assert_array_equal(scan.volumes[0][0], 4095 - pixels)


def test_a_colour_jpeg_gives_rgb():
    pixels = np.full((16, 24, 3), (200, 30, 90), np.uint8)
    dataset = picture(pixels, "RGB", 8)
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.jpeg8_encode(pixels, level=98)])
    scan = opened(save_dicom("x", [dataset], uid.JPEGBaseline8Bit)[0], 3, 2)
    np.testing.assert_allclose(scan.volumes[0][...].astype(int), pixels.transpose(2, 0, 1), atol=2)
