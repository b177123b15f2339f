"""The DICOM encodings of one image that scanners and converters produce."""

from functools import partial

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.encaps import encapsulate_extended

from lymph_dicom.demo.slide_writer import encode_tile
from tests.support.slides import (
    JPEG,
    RAW,
    TILE,
    blur_pixels,
    downsample_by_two,
    encode_unmarked_jpeg,
    list_frames,
    make_concatenation,
    make_encoded_dataset,
    make_stacked_dataset,
    make_tiled_dataset,
    replace_frames,
    save_datasets,
    select_frames,
)


def _make_shuffled(pixels, mpp, **options):
    dataset = make_tiled_dataset(pixels, mpp, sparse=True, **options)
    return select_frames(dataset, np.random.default_rng(0).permutation(dataset.NumberOfFrames).tolist())


def _make_undefined_lengths(pixels, mpp, **options):
    dataset = _make_shuffled(pixels, mpp, **options)
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = True
            for item in element.value:
                item.is_undefined_length_sequence_item = True
    return dataset


def _make_jpeg(pixels, mpp, **encapsulation):
    dataset = make_tiled_dataset(pixels, mpp, syntax=JPEG)
    return replace_frames(dataset, list_frames(dataset), **encapsulation)


def _make_extended_table(pixels, mpp):
    dataset = _make_jpeg(pixels, mpp)
    encapsulated = encapsulate_extended(list_frames(dataset))
    dataset.PixelData, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = encapsulated
    return dataset


def _make_zeroed_table(pixels, mpp):
    dataset = _make_jpeg(pixels, mpp)
    size = 4 * dataset.NumberOfFrames
    dataset.PixelData = dataset.PixelData[:8] + bytes(size) + dataset.PixelData[8 + size :]
    return dataset


def _make_cropped_edges(pixels, mpp, syntax):
    corners = [(y, x) for y in range(0, pixels.shape[0], TILE) for x in range(0, pixels.shape[1], TILE)]
    frames = [encode_tile(pixels[y : y + TILE, x : x + TILE], syntax) for y, x in corners]
    return replace_frames(make_tiled_dataset(pixels, mpp, syntax=syntax), frames)


def _make_overlapping(pixels, mpp):
    """Build a level in which a second, off-grid set of frames covers the interior tiles."""
    grid = make_tiled_dataset(pixels, mpp, sparse=True)
    shifted = make_tiled_dataset(pixels[100:, 100:], mpp, sparse=True)
    positions = [groups.PlanePositionSlideSequence[0] for groups in grid.PerFrameFunctionalGroupsSequence]
    is_border = [
        1 in (position.ColumnPositionInTotalImagePixelMatrix, position.RowPositionInTotalImagePixelMatrix)
        for position in positions
    ]
    grid = select_frames(grid, np.flatnonzero(is_border).tolist())
    for groups in shifted.PerFrameFunctionalGroupsSequence:
        groups.PlanePositionSlideSequence[0].ColumnPositionInTotalImagePixelMatrix += 100
        groups.PlanePositionSlideSequence[0].RowPositionInTotalImagePixelMatrix += 100
        grid.PerFrameFunctionalGroupsSequence.append(groups)
    return replace_frames(grid, list_frames(grid) + list_frames(shifted))


def _make_planar(pixels, mpp):
    dataset = make_encoded_dataset(pixels, mpp, lambda tile: tile.transpose(2, 0, 1).tobytes(), RAW, "RGB")
    dataset.PlanarConfiguration = 1
    return dataset


def _make_rle(pixels, mpp):
    dataset = make_tiled_dataset(pixels, mpp)
    dataset.compress(uid.RLELossless, encoding_plugin="pydicom")
    return dataset


def _make_planes(pixels, mpp, sparse):
    return make_stacked_dataset([blur_pixels(pixels), blur_pixels(pixels, 1.5), pixels], mpp, sparse)


def _make_plane_instances(pixels, mpp):
    first = make_tiled_dataset(blur_pixels(pixels), mpp, SOPInstanceUID="2.25.1")
    return [first, make_tiled_dataset(pixels, mpp, like=first)]


def _make_pyramid(pixels, mpp, **options):
    """Build a pyramid whose label, overview and thumbnail repeat the base spacing, as some converters do."""
    base = make_tiled_dataset(pixels, mpp)
    extras = [
        make_tiled_dataset(255 - pixels, mpp, like=base, flavor=flavor)
        for flavor in ("LABEL", "OVERVIEW", "THUMBNAIL")
    ]
    return [*extras, make_tiled_dataset(downsample_by_two(pixels), 2 * mpp, like=base, **options), base]


def _make_minimal(pixels, mpp):
    absent = (
        "PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber "
        "ReferringPhysicianName OpticalPathSequence NumberOfOpticalPaths TotalPixelMatrixFocalPlanes "
        "SpecimenDescriptionSequence ContainerIdentifier TotalPixelMatrixOriginSequence ImagedVolumeWidth"
    )
    return make_tiled_dataset(pixels, mpp, **dict.fromkeys(absent.split()))


def _make_per_frame_spacing(pixels, mpp):
    dataset = make_tiled_dataset(pixels, mpp, sparse=True)
    measures = dataset.SharedFunctionalGroupsSequence[0].pop("PixelMeasuresSequence")
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        groups.add(measures)
    return dataset


def _make_recoded(pixels, mpp, encode, syntax, label="RGB"):
    return make_encoded_dataset(pixels, mpp, lambda tile: encode(np.ascontiguousarray(tile)), syntax, label)


def _make_plane_series(pixels, mpp):
    """Build focal planes that each have their own series, and an origin that drifts by 0.1 nm."""
    planes = [make_tiled_dataset(blur_pixels(pixels), mpp, origin_mm=(0, 1e-10))]
    planes.append(make_tiled_dataset(pixels, mpp, like=planes[0], SeriesInstanceUID="2.25.2"))
    for z_offset_um, plane in enumerate(planes):
        plane.TotalPixelMatrixOriginSequence[0].ZOffsetInSlideCoordinateSystem = z_offset_um
    return planes


# Each takes (pixels, mpp), and returns a dataset or a list of them.
LOSSLESS_ENCODINGS = {
    "raw": make_tiled_dataset,
    "implicit VR": partial(make_tiled_dataset, syntax=uid.ImplicitVRLittleEndian),
    "color by plane": _make_planar,
    "RLE": _make_rle,
    "JPEG 2000": partial(make_tiled_dataset, syntax=uid.JPEG2000Lossless),
    "JPEG-LS": partial(make_tiled_dataset, syntax=uid.JPEGLSLossless),
    "JPEG lossless": partial(
        _make_recoded,
        encode=partial(imagecodecs.jpeg8_encode, lossless=True, outcolorspace="RGB"),
        syntax=uid.JPEGLosslessSV1,
    ),
    "HTJ2K": partial(
        _make_recoded,
        encode=partial(imagecodecs.htj2k_encode, reversible=True),
        syntax=uid.HTJ2KLossless,
        label="YBR_RCT",
    ),
    "a series for each focal plane": _make_plane_series,
    "one frame": lambda pixels, mpp: make_tiled_dataset(
        pixels, mpp, tile_size=max(pixels.shape), DimensionOrganizationType=None
    ),
    "sparse, out of order": _make_shuffled,
    "sparse, undefined lengths": _make_undefined_lengths,
    "sparse, undefined lengths, implicit VR": partial(
        _make_undefined_lengths, syntax=uid.ImplicitVRLittleEndian
    ),
    "sparse, overlapping frames": _make_overlapping,
    "spacing in each frame": _make_per_frame_spacing,
    "concatenation": lambda pixels, mpp: make_concatenation(make_tiled_dataset(pixels, mpp))[::-1],
    "sparse concatenation": lambda pixels, mpp: make_concatenation(
        _make_shuffled(pixels, mpp), counted=False
    ),
    "cropped JPEG 2000 edges": partial(_make_cropped_edges, syntax=uid.JPEG2000Lossless),
    "cropped JPEG-LS edges": partial(_make_cropped_edges, syntax=uid.JPEGLSLossless),
    "focal planes": partial(_make_planes, sparse=False),
    "sparse focal planes": partial(_make_planes, sparse=True),
    "concatenated focal planes": lambda pixels, mpp: make_concatenation(_make_planes(pixels, mpp, False), 5),
    "an instance a focal plane": _make_plane_instances,
    "optical paths": lambda pixels, mpp: make_stacked_dataset([255 - pixels, pixels], mpp, False, paths=True),
    "sparse optical paths": lambda pixels, mpp: make_stacked_dataset(
        [255 - pixels, pixels], mpp, True, paths=True
    ),
    "label, overview and thumbnail": _make_pyramid,
    "several series": partial(_make_pyramid, SeriesInstanceUID="2.25.2"),
    "a frame of reference a level": partial(_make_pyramid, FrameOfReferenceUID="2.25.3"),
    "sent twice": lambda pixels, mpp: [make_tiled_dataset(pixels, mpp)] * 2,
    "only what is needed": _make_minimal,
}
LOSSY_ENCODINGS = {
    "JPEG": _make_jpeg,
    "empty offset table": partial(_make_jpeg, has_bot=False),
    "zeroed offset table": _make_zeroed_table,
    "extended offset table": _make_extended_table,
    "fragments": partial(_make_jpeg, fragments_per_frame=3),
    "fragments, empty offset table": partial(_make_jpeg, fragments_per_frame=3, has_bot=False),
    "cropped JPEG edges": partial(_make_cropped_edges, syntax=JPEG),
    "says RGB, holds YCbCr": partial(make_tiled_dataset, syntax=JPEG, PhotometricInterpretation="RGB"),
    "says YBR, holds RGB": partial(
        make_encoded_dataset,
        encode=partial(encode_unmarked_jpeg, keep_rgb=True),
        syntax=JPEG,
        label="YBR_FULL_422",
    ),
}
ENCODINGS = LOSSLESS_ENCODINGS | LOSSY_ENCODINGS


def write_encoded_slide(directory, encoding, pixels, mpp=0.25):
    datasets = ENCODINGS[encoding](pixels, mpp)
    return save_datasets(directory, *(datasets if isinstance(datasets, list) else [datasets]))
