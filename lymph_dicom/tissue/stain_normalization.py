"""Normalizes stain by separating hematoxylin and eosin and recombining them as in a reference."""

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.tissue.features import compute_optical_density, is_stained

Triple = tuple[float, float, float]
Matrix = NDArray[np.floating]

MIN_ANGLE_DEG = 8  # stain vectors that are closer than this cannot be separated
MAX_GAIN = 3.0
MIN_SAMPLE_COUNT = 100
# Optical density, in steps of 1/256, to pixel intensity.
_INTENSITY_TABLE = np.clip(256 * np.exp(-np.arange(2**16) / 256) - 0.5, 0, 255).astype(np.uint8)


class StainVectors(BaseModel):
    """Each stain's maximum optical density in red, green and blue. The field names are card.json keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    haematoxylin: Triple
    eosin: Triple

    @property
    def matrix(self) -> Matrix:
        """The vectors as columns. The third preserves other colors, such as melanin or mast cell granules."""
        residual = np.cross(self.haematoxylin, self.eosin)
        return np.column_stack([self.haematoxylin, self.eosin, residual / np.linalg.norm(residual)])


# The vectors of Ruifrok and Johnston 2001, at the strength of a well-stained section.
DEFAULT_STAIN_VECTORS = StainVectors(haematoxylin=(1.04, 1.12, 0.46), eosin=(0.05, 0.69, 0.08))


def estimate_stain_vectors(pixels: Rgb, reference: StainVectors = DEFAULT_STAIN_VECTORS) -> StainVectors:
    """Take the two extreme hues as the stains (Macenko et al. 2009), falling back to `reference`."""
    densities = compute_optical_density(pixels)
    samples = densities[is_stained(densities)]
    if len(samples) < MIN_SAMPLE_COUNT:
        return reference
    reference_vectors = reference.matrix[:, :2]
    unit_vectors = _find_extreme_hues(samples)
    if unit_vectors[:, 0] @ unit_vectors[:, 1] > np.cos(np.radians(MIN_ANGLE_DEG)):
        unit_vectors = reference_vectors / np.linalg.norm(reference_vectors, axis=0)
    strengths = np.quantile(samples @ np.linalg.pinv(unit_vectors).T, 0.99, axis=0)
    reference_strengths = np.linalg.norm(reference_vectors, axis=0)
    stains = unit_vectors * np.clip(strengths, reference_strengths / MAX_GAIN, reference_strengths * MAX_GAIN)
    return StainVectors(haematoxylin=stains[:, 0].tolist(), eosin=stains[:, 1].tolist())


def normalize_stain(pixels: Rgb, source: StainVectors, reference: StainVectors) -> Rgb:
    densities = cv2.transform(
        compute_optical_density(pixels), 256 * reference.matrix @ np.linalg.inv(source.matrix)
    )
    return _INTENSITY_TABLE[densities.clip(0, len(_INTENSITY_TABLE) - 1).astype(np.uint16)]


def _find_extreme_hues(samples: NDArray[np.floating]) -> Matrix:
    """Return two unit columns; the first absorbs more red, as hematoxylin does."""
    plane = np.linalg.eigh(samples.T @ samples)[1][:, :0:-1]
    plane[:, 0] *= np.sign(plane[:, 0].sum())
    along, across = (samples @ plane).T
    angles = np.quantile(np.arctan2(across, along), [0.05, 0.95])  # excludes blood and pigment
    unit_vectors = plane @ np.stack([np.cos(angles), np.sin(angles)])
    return unit_vectors[:, np.argsort(-unit_vectors[0])]
