"""The sharpest focal plane is read and named, however the planes are stored."""

import tempfile

import numpy as np
import pytest
import tifffile

from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.dicom.instances import is_open_ended, read_instance_header
from lymph_dicom.slides.factory import open_slide
from tests.support.slides import (
    JPEG,
    blur_pixels,
    downsample_by_two,
    make_stacked_dataset,
    make_tiled_dataset,
    make_tissue,
    measure_difference,
    read_base_level,
    save_datasets,
)
from tests.support.vendor_slides import MRXS_OFFSET_PX, write_mrxs, write_ndpi, write_scn, write_svs

SHARP = make_tissue(384, 256)
JPEG_LOSS = 4


def make_planes(sharp_index):
    return [SHARP if index == sharp_index else blur_pixels(SHARP, 1 + index / 2) for index in range(3)]


def make_plane_instances(planes, has_z_offsets=True):
    datasets = []
    for index, pixels in enumerate(planes):
        attributes = {"TotalPixelMatrixFocalPlanes": 3} if has_z_offsets else {}
        like = datasets[0] if datasets else None
        uid = f"2.25.{9 - index if has_z_offsets else index + 1}"
        datasets.append(make_tiled_dataset(pixels, syntax=JPEG, like=like, SOPInstanceUID=uid, **attributes))
        if has_z_offsets:
            datasets[-1].TotalPixelMatrixOriginSequence[0].ZOffsetInSlideCoordinateSystem = index
    return datasets


def write_tiff(path, planes, **options):
    tifffile.imwrite(path, np.array(planes), photometric="rgb", **options)


WRITERS = {
    "slide.svs": write_svs,
    "slide.ndpi": write_ndpi,
    "slide.scn": write_scn,
    "slide.ome.tif": lambda path, planes: write_tiff(
        path, planes, tile=(128, 128), metadata={"axes": "ZYXS"}
    ),
    "imagej.tif": lambda path, planes: write_tiff(path, planes, imagej=True, metadata={"axes": "ZYXS"}),
    "pages.tif": lambda path, planes: write_tiff(path, planes, metadata=None),
    "depth.tif": lambda path, planes: write_tiff(
        path, planes, volumetric=True, tile=(128, 128), metadata=None
    ),
    "channels.ome.tif": lambda path, planes: tifffile.imwrite(
        path, np.transpose(planes, (3, 0, 1, 2)), photometric="minisblack", metadata={"axes": "CZYX"}
    ),
}


def assert_reads_sharp_plane(path, sharp_index):
    assert measure_difference(read_base_level(path, 0.25), SHARP) < JPEG_LOSS
    with open_slide(path, 0.25) as slide:
        assert f"3 focal planes; the sharpest (number {sharp_index + 1})" in slide.notes[-1]


@pytest.mark.parametrize("sharp_index", [0, 2])
@pytest.mark.parametrize("name", WRITERS)
def test_open_slide_stack_in_one_file_reads_sharpest_plane(tmp_path, name, sharp_index):
    WRITERS[name](tmp_path / name, make_planes(sharp_index))
    assert_reads_sharp_plane(tmp_path / name, sharp_index)


@pytest.mark.parametrize("has_z_offsets", [True, False])
@pytest.mark.parametrize("name", ["", "0.dcm", "1.dcm", "2.dcm"])
def test_open_slide_any_plane_instance_reads_sharpest_plane(tmp_path, name, has_z_offsets):
    save_datasets(tmp_path, *make_plane_instances(make_planes(2), has_z_offsets))
    assert_reads_sharp_plane(tmp_path / name, 2)


@pytest.mark.parametrize(
    ("planes", "expected_note"),
    [(make_planes(0), "(number 1)"), (make_planes(2), "(number 3)"), ([SHARP, 255 - SHARP], "default plane")],
    ids=["first", "last", "different content"],
)
def test_open_slide_mrxs_stack_reads_sharpest_plane(tmp_path, monkeypatch, planes, expected_note):
    path = write_mrxs(tmp_path / "slide.mrxs", *planes)
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    with open_slide(path) as slide:
        pixels = slide.read_region(PixelBox(*MRXS_OFFSET_PX, 384, 256), 0.25)
        assert (slide.name, slide.paths) == ("slide.mrxs", (path,))
        assert expected_note in slide.notes[0]
    assert measure_difference(pixels, SHARP) < JPEG_LOSS
    assert not list(temporary_directory.iterdir())


def test_open_slide_mostly_background_compares_planes_on_tissue(tmp_path):
    noise = np.random.default_rng(0).integers(236, 250, (1280, 1280, 3), np.uint8)
    planes = [noise, np.full_like(noise, 243)]
    for plane, tissue in zip(planes, (blur_pixels(SHARP, 1), SHARP), strict=True):
        plane[:128, 384:512] = tissue[:128, :128]
    slide = open_slide(save_datasets(tmp_path, make_stacked_dataset(planes, 0.25, sparse=False)))
    assert np.array_equal(slide.read_region(PixelBox(384, 0, 128, 128), 0.25), SHARP[:128, :128])


def test_read_region_coarser_level_of_defocused_plane_is_not_used(tmp_path):
    datasets = make_plane_instances(make_planes(1))
    half = make_tiled_dataset(downsample_by_two(blur_pixels(SHARP)), 0.5, like=datasets[0])
    slide = open_slide(save_datasets(tmp_path, *datasets, half))
    assert (
        measure_difference(slide.read_region(PixelBox(0, 0, 192, 128), 0.5), downsample_by_two(SHARP))
        < JPEG_LOSS
    )


def test_is_open_ended_until_all_stated_planes_arrive(tmp_path):
    save_datasets(tmp_path, *make_plane_instances(make_planes(2)))
    instances = [read_instance_header(path) for path in sorted(tmp_path.iterdir())]
    assert [is_open_ended(instances[:count]) for count in (1, 2, 3)] == [
        True,
        True,
        False,
    ]
    assert len({instance.plane_key for instance in instances}) == 3
    assert "focal planes" in open_slide(instances[0].path, include_sibling_files=False).notes[0]


def test_open_slide_tiff_pages_of_different_tissue_reads_first(tmp_path):
    first = blur_pixels(SHARP)
    write_tiff(tmp_path / "fields.tif", [first, make_tissue(384, 256, seed=1)], metadata=None)
    assert np.array_equal(read_base_level(tmp_path / "fields.tif", 0.25), first)
