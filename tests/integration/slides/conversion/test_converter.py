"""A converted slide is valid DICOM, and other readers get the source's pixels from it."""

import os
import shutil
import subprocess
import tracemalloc

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from pydicom import dcmread, uid
from wsidicom import WsiDicom

from lymph_dicom import convert_slide
from lymph_dicom.errors import SettingsError
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.dicom import writer
from lymph_dicom.slides.errors import CorruptSlideError, PixelSpacingError, UnsupportedFormatError
from lymph_dicom.slides.factory import open_slide
from tests.support import vendor_slides
from tests.support.environment import require_executable, run_cli
from tests.support.slides import (
    blur_pixels,
    encode_with_pillow,
    list_frames,
    make_linear_rgb_profile,
    make_tissue,
    measure_difference,
    read_base_level,
    to_linear_rgb,
)
from tests.support.vendor_slides import JPEG_OPTIONS, MRXS_OFFSET_PX, SCN_OFFSET_PX, write_svs

PIXELS = np.tile(make_tissue(384, 256), (1, 3, 1))
TIFF_OPTIONS = {"tile": (128, 128), "metadata": {"mpp": 0.25}}
# The writer of each file, and the largest difference that its conversion may introduce.
SOURCES = {
    "slide.svs": (lambda path: write_svs(path, [PIXELS]), 0),
    "jpeg-2000.svs": (lambda path: write_svs(path, [PIXELS], compression=33005), 0),
    "slide.ndpi": (lambda path: vendor_slides.write_ndpi(path, [PIXELS]), 0),
    "slide.scn": (lambda path: vendor_slides.write_scn(path, [PIXELS]), 0),
    "slide.bif": (lambda path: vendor_slides.write_bif(path, PIXELS, 0), 0),
    "slide.mrxs": (lambda path: vendor_slides.write_mrxs(path, PIXELS), 2),
    "deflate.tif": (
        lambda path: tifffile.imwrite(path, PIXELS[:200, :1100], compression="zlib", **TIFF_OPTIONS),
        0,
    ),
    "deflate.svs": (lambda path: write_svs(path, [PIXELS], compression="zlib"), 0),
    "field.png": (lambda path: Image.fromarray(PIXELS[:99, :99]).save(path, dpi=(101_600, 101_600)), 0),
}


@pytest.fixture
def svs(tmp_path):
    return write_svs(
        tmp_path / "slide.svs", [PIXELS], "MPP = 0.25|Date = 12/29/09|Time = 09:59:15|User = Operator"
    )


def assert_valid(paths):
    for path in paths:
        report = subprocess.run([require_executable("dciodvfy"), path], capture_output=True, text=True).stderr
        assert "VLWholeSlideMicroscopyImage" in report
        assert "Error" not in report


def assert_readers_return(paths, expected, tolerance=0):
    size = expected.shape[1::-1]
    with openslide.OpenSlide(paths[0]) as first_peer, WsiDicom.open(paths) as second_peer:
        assert first_peer.level_count == len(second_peer.levels) == len(paths)
        for image in (peer.read_region((0, 0), 0, size) for peer in (first_peer, second_peer)):
            assert measure_difference(np.asarray(image.convert("RGB")), expected) <= tolerance
    assert measure_difference(read_base_level(paths[0]), expected) <= tolerance + 0.01


@pytest.mark.parametrize("name", SOURCES)
def test_convert_slide_writes_valid_pyramid_with_source_pixels(tmp_path, name):
    write_source, tolerance = SOURCES[name]
    write_source(source := tmp_path / name)
    paths = convert_slide(source, tmp_path / "output", patient_id="P1", species="dog")

    left, top = {"slide.scn": SCN_OFFSET_PX, "slide.mrxs": MRXS_OFFSET_PX}.get(name, (0, 0))
    with open_slide(paths) as converted:
        width, height = converted.levels[0].width, converted.levels[0].height
        expected = read_base_level(source)[top : top + height, left : left + width]
        assert [int(converted.properties.get(f"lymph-dicom.crop-{axis}", 0)) for axis in "xy"] == [left, top]
        assert converted.levels[0].mpp_x == pytest.approx(0.25)
        overview = converted.read_region(PixelBox(0, 0, width // 4, height // 4), 1)
    assert measure_difference(expected, PIXELS[:height, :width]) < 4
    assert (
        measure_difference(
            overview, np.asarray(Image.fromarray(expected).reduce(4))[: height // 4, : width // 4]
        )
        < 6
    )
    assert sorted(paths) == sorted((tmp_path / "output").iterdir())
    assert_readers_return(paths, expected, tolerance)
    assert_valid(paths)


@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_convert_slide_real_aperio_file_copies_tiles(data, tmp_path, name):
    source = data / "slides/vendor" / name
    paths = convert_slide(source, tmp_path, mpp=0.499)
    with tifffile.TiffFile(source) as tiff:
        tiles = [
            tile
            for tile, _ in tiff.filehandle.read_segments(
                tiff.pages.first.dataoffsets, tiff.pages.first.databytecounts, sort=False
            )
        ]
    assert all(tile[2:] in frame for tile, frame in zip(tiles, list_frames(dcmread(paths[0])), strict=True))
    with openslide.OpenSlide(source) as original, openslide.OpenSlide(paths[0]) as converted:
        assert converted.dimensions == original.dimensions
        assert np.array_equal(
            *(slide.read_region((700, 900), 0, (600, 600)) for slide in (original, converted))
        )
    assert_valid(paths)


def test_convert_slide_same_content_gives_identical_files(svs, tmp_path):
    first_paths = convert_slide(svs, tmp_path / "first", patient_id="P1")
    (tmp_path / "copy").mkdir()
    os.utime(copy := shutil.copy(svs, tmp_path / "copy"), (0, 0))
    second_paths = convert_slide(copy, tmp_path / "second", patient_id="P1")
    assert [path.read_bytes() for path in first_paths] == [path.read_bytes() for path in second_paths]
    renamed_paths = convert_slide(svs.rename(tmp_path / "renamed.svs"), tmp_path / "third", patient_id="P1")
    assert [path.name for path in renamed_paths] == [path.name for path in first_paths]


def test_convert_slide_uids_follow_content_and_identity(svs, tmp_path):
    other_svs = write_svs(tmp_path / "other.svs", [PIXELS[::-1]])
    headers = [
        dcmread(convert_slide(source, tmp_path / "output", patient_id=patient_id, accession=accession)[0])
        for source, patient_id, accession in [
            (svs, "P1", "A1"), (other_svs, "P1", "A1"), (svs, "P2", "A1"), (svs, "", ""), (other_svs, "", ""),
        ]
    ]  # fmt: skip
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        assert len({header[keyword].value for header in headers}) == 5
    assert all(header.file_meta.MediaStorageSOPInstanceUID == header.SOPInstanceUID for header in headers)
    study_uids = [header.StudyInstanceUID for header in headers]
    assert [study_uids.index(study_uid) for study_uid in study_uids] == [0, 0, 2, 3, 4]
    assert (headers[-1].PatientID, headers[-1].PatientName) == ("", "")


def test_convert_slide_omits_label_and_operator_unless_asked(svs, tmp_path):
    paths = convert_slide(svs, tmp_path / "default")
    assert [dcmread(path).ImageType[2] for path in paths] == ["VOLUME", "VOLUME"]
    assert b"Operator" not in paths[0].read_bytes()
    paths = convert_slide(svs, tmp_path / "labeled", include_label=True)
    assert dcmread(paths[-1]).pixel_array[20, 30].tolist() == pytest.approx([20, 200, 20], abs=3)
    assert_valid(paths)


@pytest.mark.parametrize("options", [JPEG_OPTIONS, {"compression": "zlib"}], ids=["copied", "encoded"])
def test_convert_slide_keeps_icc_profile_and_stored_colors(tmp_path, options):
    profile = make_linear_rgb_profile()
    tifffile.imwrite(
        source := tmp_path / "slide.tif", to_linear_rgb(PIXELS), iccprofile=profile, **options, **TIFF_OPTIONS
    )
    paths = convert_slide(source, tmp_path / "output")
    assert [dcmread(path).OpticalPathSequence[0].ICCProfile for path in paths] == [profile] * 2
    assert np.array_equal(read_base_level(paths[0]), read_base_level(source))
    assert open_slide(paths).read_region(PixelBox(0, 0, 288, 64), 1).mean() == pytest.approx(
        PIXELS.mean(), abs=6
    )


def test_convert_slide_focal_stack_writes_sharpest_plane_with_note(tmp_path):
    source = write_svs(tmp_path / "stack.svs", [blur_pixels(PIXELS), PIXELS])
    paths = convert_slide(source, tmp_path / "output")
    assert measure_difference(read_base_level(paths[0]), PIXELS) < 4
    assert "2 focal planes; the sharpest (number 2)" in open_slide(paths).notes[0]


def test_convert_slide_omitted_tile_becomes_white(tmp_path):
    tiles = iter([PIXELS[:128, :128], None])
    tifffile.imwrite(
        source := tmp_path / "slide.tif",
        tiles,
        shape=(128, 256, 3),
        dtype="u1",
        **JPEG_OPTIONS,
        **TIFF_OPTIONS,
    )
    expected = read_base_level(source)
    assert (expected[:, 128:] == 255).all()
    assert_readers_return(convert_slide(source, tmp_path / "output"), expected)


def test_convert_slide_over_basic_table_limit_writes_extended_table(svs, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BASIC_TABLE_BYTES", 1000)
    paths = convert_slide(svs, tmp_path / "output")
    assert "ExtendedOffsetTable" in dcmread(paths[0])
    assert_readers_return(paths, read_base_level(svs))
    assert_valid(paths)


def test_convert_slide_memory_is_independent_of_file_size(tmp_path):
    frame = encode_with_pillow(PIXELS[:256, :256], format="JPEG") + bytes(4 * 2**20)
    source = tmp_path / "slide.tif"
    tifffile.imwrite(
        source, iter([frame] * 16), shape=(1024, 1024, 3), dtype="u1", tile=(256, 256), compression="jpeg"
    )
    convert_slide(source, tmp_path, mpp=0.25)  # imports modules
    tracemalloc.start()
    try:
        convert_slide(source, tmp_path, mpp=0.25)
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [JPEG_OPTIONS, {"compression": "zlib"}], ids=["copied", "encoded"])
def test_convert_slide_truncated_source_raises_and_writes_nothing(tmp_path, options):
    tifffile.imwrite(source := tmp_path / "slide.tif", PIXELS, **options, **TIFF_OPTIONS)
    source.write_bytes(source.read_bytes()[:-2000])
    with pytest.raises(CorruptSlideError):
        convert_slide(source, tmp_path / "output")
    assert not list(tmp_path.glob("output/*"))


def test_convert_slide_invalid_input_raises(svs, tmp_path):
    with pytest.raises(UnsupportedFormatError):
        convert_slide(convert_slide(svs, tmp_path / "output")[0], tmp_path)
    with pytest.raises(PixelSpacingError):
        convert_slide(write_svs(tmp_path / "unscaled.svs", [PIXELS], "AppMag = 40"), tmp_path)
    for parameter, value in [("accession", "A" * 17), ("patient_id", "P1\\P2"), ("patient_name", "Rex\n2")]:
        with pytest.raises(SettingsError) as raised:
            convert_slide(svs, tmp_path, **{parameter: value})
        assert raised.value.parameter == parameter


def test_convert_command_writes_identity_and_prints_paths(svs, tmp_path):
    identity = "--patient-id", "P1", "--patient-name", "Müller^Rex", "--accession", "A1", "--species", "Katze"
    stdout = run_cli("convert", svs, "--out", tmp_path / "output", *identity, "--mpp", 0.3).stdout
    with open_slide(stdout.splitlines()) as slide:
        header = slide.levels[0].headers[0]
        assert (slide.patient_id, slide.species, slide.levels[0].mpp_x) == ("P1", "cat", 0.3)
    assert (header.PatientName, header.AccessionNumber, header.ContainerIdentifier) == (
        "Müller^Rex",
        "A1",
        "slide",
    )
    assert header.AcquisitionDateTime == "20091229095915"
    assert header.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit
