"""Builders of small DICOM slides, and functions that rearrange their frames."""

from copy import deepcopy
from functools import cache
from io import BytesIO
from itertools import pairwise

import cv2
import numpy as np
from PIL import Image, ImageCms
from pydicom import Dataset, dcmwrite, uid
from pydicom.encaps import encapsulate, generate_frames

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.demo.slide_writer import build_slide_dataset
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.factory import open_slide

JPEG, RAW = uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian
TILE = 128
ORIENTATIONS = [
    (*row, 0, *column, 0)
    for row in [(1, 0), (-1, 0), (0, 1), (0, -1)]
    for column in [(row[1], row[0]), (-row[1], -row[0])]
]


@cache
def make_tissue(width=420, height=300, seed=0):
    """Return synthetic H&E at 0.25 µm/px. The default size is not a multiple of TILE."""
    return draw_phantom(max(width, height), 0.25, 6, seed).pixels[:height, :width]


def read_base_level(path, mpp=None):
    """Return all pixels of the base level of the slide at `path`."""
    with open_slide([path], mpp) as slide:
        level = slide.levels[0]
        return slide.read_region(PixelBox(0, 0, level.width, level.height), level.mpp_x)


def measure_difference(pixels, others):
    """Return the mean absolute difference in the worst 32 px block, which exposes one wrong tile."""
    assert pixels.shape == others.shape
    return cv2.blur(cv2.absdiff(pixels, others).astype(np.float32), (32, 32)).mean(axis=2).max()


def save_datasets(directory, *datasets):
    directory.mkdir(exist_ok=True)
    for dataset in datasets:
        dcmwrite(directory / f"{len(list(directory.iterdir()))}.dcm", dataset, enforce_file_format=True)
    return directory


def make_tiled_dataset(pixels, mpp=0.25, sparse=False, **options):
    matrix_size = pixels.shape[1::-1] if sparse else None
    return build_slide_dataset(pixels, mpp, **{"tile_size": TILE, "matrix_size": matrix_size} | options)


def list_frames(dataset):
    count = int(dataset.NumberOfFrames)
    if dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        return list(generate_frames(dataset.PixelData, number_of_frames=count))
    return [frame.tobytes() for frame in np.frombuffer(dataset.PixelData, np.uint8).reshape(count, -1)]


def replace_frames(dataset, frames, syntax=None, **encapsulation):
    dataset.file_meta.TransferSyntaxUID = syntax = syntax or dataset.file_meta.TransferSyntaxUID
    dataset.NumberOfFrames = len(frames)
    dataset.PixelData = encapsulate(frames, **encapsulation) if syntax.is_encapsulated else b"".join(frames)
    dataset["PixelData"].is_undefined_length = syntax.is_encapsulated
    return dataset


def select_frames(dataset, indices):
    """Return a copy of `dataset` with the frames at `indices`, in that order."""
    dataset, frames = deepcopy(dataset), list_frames(dataset)
    if groups := dataset.get("PerFrameFunctionalGroupsSequence"):
        dataset.PerFrameFunctionalGroupsSequence = [groups[index] for index in indices]
    return replace_frames(dataset, [frames[index] for index in indices])


def make_concatenation(dataset, parts=3, counted=True):
    concatenation_uid = uid.generate_uid()
    boundaries = np.linspace(0, dataset.NumberOfFrames, parts + 1).astype(int).tolist()
    datasets = [select_frames(dataset, range(start, end)) for start, end in pairwise(boundaries)]
    for number, part in enumerate(datasets):
        part.SOPInstanceUID = uid.generate_uid()
        part.ConcatenationUID, part.SOPInstanceUIDOfConcatenationSource = (
            concatenation_uid,
            dataset.SOPInstanceUID,
        )
        part.InConcatenationNumber, part.ConcatenationFrameOffsetNumber = number + 1, boundaries[number]
        if counted:
            part.InConcatenationTotalNumber = parts
    return datasets


def make_encoded_dataset(pixels, mpp, encode, syntax, label, **encapsulation):
    """Return a slide whose frames are `encode(tile)`, with `label` as PhotometricInterpretation."""
    dataset = make_tiled_dataset(pixels, mpp, PhotometricInterpretation=label)
    tiles = np.frombuffer(dataset.PixelData, np.uint8).reshape(-1, TILE, TILE, 3)
    return replace_frames(dataset, [encode(tile) for tile in tiles], syntax, **encapsulation)


def encode_with_pillow(tile, mode="RGB", **options):
    stream = BytesIO()
    Image.fromarray(tile).convert(mode).save(stream, **options)
    return stream.getvalue()


def to_ycbcr(tile):
    return np.asarray(Image.fromarray(tile).convert("YCbCr"))


def encode_unmarked_jpeg(tile, keep_rgb):
    """Encode `tile` as Aperio does, with no marker of its color space."""
    stream = encode_with_pillow(tile, format="JPEG", quality=95, subsampling=0, keep_rgb=keep_rgb)
    stream = stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]
    stream = stream.replace(b"\x03R\x11\x00G\x11\x00B", b"\x03\x00\x11\x00\x01\x11\x00\x02", 1)
    return stream.replace(b"\x03R\x00G\x00B", b"\x03\x00\x00\x01\x00\x02", 1)


def blur_pixels(pixels, sigma=3):
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def downsample_by_two(pixels):
    even = pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2]
    return cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def make_oriented_dataset(pixels, mpp, orientation, center_mm=(-3.0, 12.0)):
    """Return `pixels` as scanned in `orientation`. On the slide, rows run along +x and columns along +y."""
    row, column = np.reshape(orientation, (2, 3))[:, :2]
    if row[1]:
        pixels = pixels.transpose(1, 0, 2)
    pixels = np.ascontiguousarray(pixels[:: column.sum(), :: row.sum()])
    height, width = pixels.shape[:2]
    origin_mm = center_mm - (row * (width - 1) + column * (height - 1)) * mpp / 2000
    return make_tiled_dataset(pixels, mpp, orientation=orientation, origin_mm=tuple(origin_mm))


def make_stacked_dataset(layers, mpp, sparse, paths=False):
    """Store `layers` as focal planes or, with `paths`, as optical paths of which the last is brightfield."""
    dataset, *others = datasets = [make_tiled_dataset(layer, mpp, sparse) for layer in layers]
    frames = [frame for layer in datasets for frame in list_frames(layer)]
    if paths:
        brightfield_path = dataset.OpticalPathSequence[0]
        dataset.OpticalPathSequence = [deepcopy(brightfield_path) for _ in layers]
        for number, path in enumerate(dataset.OpticalPathSequence):
            path.OpticalPathIdentifier = f"path {number}"
            path.IlluminationTypeCodeSequence[0].CodeValue = "111744" if number == len(others) else "111746"
        dataset.NumberOfOpticalPaths = len(layers)
        del dataset.SharedFunctionalGroupsSequence[0].OpticalPathIdentificationSequence
    else:
        dataset.TotalPixelMatrixFocalPlanes = len(layers)
    if sparse:
        for number, layer in enumerate(datasets):
            for index, groups in enumerate(layer.PerFrameFunctionalGroupsSequence):
                # The tilt of the section exceeds the plane spacing.
                groups.PlanePositionSlideSequence[0].ZOffsetInSlideCoordinateSystem = number + 0.75 * index
                if paths:
                    groups.OpticalPathIdentificationSequence = [Dataset()]
                    groups.OpticalPathIdentificationSequence[0].OpticalPathIdentifier = f"path {number}"
        for layer in others:
            dataset.PerFrameFunctionalGroupsSequence.extend(layer.PerFrameFunctionalGroupsSequence)
    dataset = replace_frames(dataset, frames)
    return (
        select_frames(dataset, np.random.default_rng(0).permutation(len(frames)).tolist())
        if sparse
        else dataset
    )


def make_linear_rgb_profile():
    """Return the ICC profile of a scanner with sRGB's primaries and a gamma of 1."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "Scan".encode("utf-16-be"))
    start = profile.index(b"para") + 8
    return profile[:start] + bytes(4) + (2**16).to_bytes(4) + profile[start + 8 :]


def to_linear_rgb(pixels):
    """Return sRGB `pixels` as the scanner of `make_linear_rgb_profile` records them."""
    return np.round(255 * ((pixels / 255 + 0.055) / 1.055) ** 2.4).astype(np.uint8)
