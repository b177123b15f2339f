"""Registers two sections of one block by the edges in their saturation.

A follicle is paler than its surroundings in H&E and darker in CD20, so brightness cannot be
compared. The orientation of an edge can, whichever side is darker.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from lymph_dicom.errors import SlideError
from lymph_dicom.geometry.types import Points, Rgb

Plane = NDArray[np.float32]
Affine = NDArray[np.float64]  # 3 × 3, from the fixed image's pixels to the moving image's

SEARCH_PX = 128  # the tissue's longer side during the search over all angles
ANGLE_STEP_DEG = 6
CANDIDATE_POSE_COUNT = 4
SCORING_PX, REFINEMENT_SIZES_PX = 160, (320, 640)
WINDOW_PX, SEARCH_RADIUS_PX = 40, 12  # of each window's template matching
TOLERANCE_PX = 3  # the largest residual of a window that agrees with the fit
MIN_AGREEMENT = 0.5  # unrelated sections reach about a third
MIN_AGREEMENT_MARGIN = 0.15  # over any other pose
MIN_WINDOW_COUNT = 12


class RegistrationError(SlideError):
    """The two images do not show the same tissue."""


@dataclass(frozen=True, eq=False)
class Registration:
    affine: Affine
    anchors_px: Points  # in the fixed image
    residuals_px: Points  # of the affine fit at each anchor; sections deform
    smoothing_px: float
    agreement: float  # the fraction of windows whose match agrees with the affine fit

    def to_moving(self, points_px: Points) -> Points:
        """Map `points_px` from the fixed image to the moving image. Pixel centers are integers."""
        distances = ((points_px[:, None] - self.anchors_px) ** 2).sum(axis=2)
        weights = np.exp(-distances / (2 * self.smoothing_px**2))
        # Far from every anchor, only the affine fit applies.
        deformation = weights @ self.residuals_px / (weights.sum(axis=1, keepdims=True) + 0.1)
        return _apply_affine(self.affine, points_px) + deformation

    def warp_image(self, moving: Rgb, shape: tuple[int, int]) -> Rgb:
        """Resample `moving` onto the fixed image's pixel grid, which has `shape`."""
        step = 32
        y, x = (
            np.mgrid[-step : shape[0] + 2 * step : step, -step : shape[1] + 2 * step : step] + (step - 1) / 2
        )
        coarse = self.to_moving(np.column_stack([x.ravel(), y.ravel()])).astype(np.float32)
        source_px = cv2.resize(coarse.reshape(*x.shape, 2), None, fx=step, fy=step)
        source_px = source_px[step : step + shape[0], step : step + shape[1]]
        warped = cv2.remap(
            moving, source_px[..., 0], source_px[..., 1], cv2.INTER_LINEAR, borderValue=(255, 255, 255)
        )
        return np.asarray(warped, np.uint8)


def compute_saturation(pixels: Rgb) -> Plane:
    """Return the HSV saturation, from 0 to 1."""
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)[..., 1] / np.float32(255)


def register_sections(fixed: Rgb, moving: Rgb) -> Registration:
    """Register two images of equal resolution, which may differ by any rotation and by mirroring."""
    sections = _Section(fixed), _Section(moving)
    side_px = max(section.side_px for section in sections)
    scoring_scale = min(1.0, SCORING_PX / side_px)
    poses = [
        _refine_pose(*sections, _refine_pose(*sections, pose, scoring_scale).affine, scoring_scale)
        for pose in _find_candidate_poses(*sections, SEARCH_PX / side_px)
    ]
    best = max(poses, key=lambda pose: pose.agreement)
    if best.agreement < MIN_AGREEMENT:
        raise _build_alignment_error(
            f"{best.agreement:.0%} of the tissue matches, and the minimum is {MIN_AGREEMENT:.0%}"
        )
    for other_pose in poses:
        distances_px = np.linalg.norm(
            other_pose.to_moving(best.anchors_px) - best.to_moving(best.anchors_px), axis=1
        )
        if (
            distances_px.mean() > side_px / 10
            and other_pose.agreement > best.agreement - MIN_AGREEMENT_MARGIN
        ):
            raise _build_alignment_error("another orientation matches about as well")
    # Sections that were cut far apart share no fine detail, and keep the coarse fit.
    for size_px in REFINEMENT_SIZES_PX:
        finer = _refine_pose(*sections, best.affine, min(1.0, size_px / side_px))
        if finer.agreement < MIN_AGREEMENT:
            break
        best = replace(finer, agreement=best.agreement)
    return best


def _build_alignment_error(reason: str) -> RegistrationError:
    return RegistrationError(
        f"The CD20 slide does not align with the H&E: {reason}. Check that both are of one block and that "
        "their scales are right, or draw the follicles as ROIs and leave the CD20 slide out."
    )


class _Section:
    def __init__(self, pixels: Rgb) -> None:
        # The square root brings a faint counterstain closer to the DAB beside it.
        self.plane = np.sqrt(compute_saturation(pixels))
        smooth = cv2.blur(self.plane, (5, 5))
        self.background_level = float(np.quantile(smooth[::4, ::4], 0.02))
        rows, columns = np.nonzero(smooth > self.background_level + 0.08)
        if len(rows) < 100:
            raise RegistrationError("The H&E or the CD20 slide shows no tissue to align. Check both scans.")
        low, high = np.quantile(np.column_stack([columns, rows]), [0.002, 0.998], axis=0)
        self.center_px, self.side_px = (low + high) / 2, float((high - low).max())
        self._smoothed: dict[float, Plane] = {}

    def compute_edges(self, to_source: Affine, size_px: int, scale: float) -> Plane:
        """Return gradients as vectors at twice their angle, which removes their sign; (size, size, 2)."""
        if scale not in self._smoothed:
            self._smoothed[scale] = np.asarray(cv2.GaussianBlur(self.plane, (0, 0), 1.5 / scale), np.float32)
        flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (size_px, size_px)
        # NaN outside the scan keeps its border from being detected as an edge.
        view = cv2.warpAffine(self._smoothed[scale], to_source[:2], size, flags=flags, borderValue=np.nan)
        x, y = (np.nan_to_num(cv2.Sobel(view, cv2.CV_32F, *order)) for order in ((1, 0), (0, 1)))
        strength = x * x + y * y
        min_strength = max(float(strength.mean()) / 2, 1e-4)
        return np.dstack([x * x - y * y, 2 * x * y]) / (strength + min_strength)[..., None]

    def build_view(self, size_px: int, scale: float, angle_deg: float = 0, mirrored: bool = False) -> Affine:
        """Return the map from a square of `size_px`, centered on the tissue, to this section's pixels."""
        cosine, sine = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
        linear = np.array([[cosine, -sine], [sine, cosine]]) * [-1 if mirrored else 1, 1] / scale
        return np.vstack(
            [np.column_stack([linear, self.center_px - linear.sum(axis=1) * size_px / 2]), [0, 0, 1]]
        )


def _find_candidate_poses(fixed: _Section, moving: _Section, scale: float) -> Iterator[Affine]:
    """Yield the rotations and translations with the highest edge correlation."""
    size_px = SEARCH_PX * 3 // 2
    fixed_view = fixed.build_view(size_px, scale)

    def compute_spectrum(edges: Plane) -> Plane:
        return np.asarray(cv2.dft(edges), np.float32)

    fixed_spectrum = compute_spectrum(fixed.compute_edges(fixed_view, size_px, scale))
    candidates = []
    for mirrored in (False, True):
        for angle_deg in range(0, 360, ANGLE_STEP_DEG):
            view = moving.build_view(size_px, scale, angle_deg, mirrored)
            product = cv2.mulSpectrums(
                compute_spectrum(moving.compute_edges(view, size_px, scale)), fixed_spectrum, 0, conjB=True
            )
            _, score, _, peak = cv2.minMaxLoc(cv2.idft(product)[..., 0])
            shift = np.eye(3)
            shift[:2, 2] = (np.array(peak) + size_px // 2) % size_px - size_px // 2
            candidates.append((score, mirrored, angle_deg, view @ shift @ np.linalg.inv(fixed_view)))
    for _ in range(CANDIDATE_POSE_COUNT):
        _, mirrored, angle_deg, affine = max(candidates, key=lambda pose: pose[0])
        yield affine
        candidates = [
            pose for pose in candidates if pose[1] != mirrored or 20 < (pose[2] - angle_deg) % 360 < 340
        ]


def _refine_pose(fixed: _Section, moving: _Section, affine: Affine, scale: float) -> Registration:
    """Match small windows near the pose `affine`, and fit a new affine map by RANSAC."""
    size_px = round(fixed.side_px * scale) + WINDOW_PX + 2 * SEARCH_RADIUS_PX
    view = fixed.build_view(size_px, scale)
    centers, shifts = _match_windows(
        fixed.compute_edges(view, size_px, scale), moving.compute_edges(affine @ view, size_px, scale)
    )
    failed = Registration(affine, np.empty((0, 2)), np.empty((0, 2)), 1, 0)
    if len(centers) < MIN_WINDOW_COUNT:
        return failed
    anchors_px, matches_px = _apply_affine(view, centers), _apply_affine(affine @ view, centers + shifts)
    tolerance_px = TOLERANCE_PX / scale
    fit, _ = cv2.estimateAffine2D(anchors_px, matches_px, ransacReprojThreshold=tolerance_px)
    if fit is None:
        return failed
    affine = np.vstack([fit, [0, 0, 1]])
    residuals_px = matches_px - _apply_affine(affine, anchors_px)
    errors_px = np.linalg.norm(residuals_px, axis=1)
    inliers = errors_px < 2 * tolerance_px
    agreement = float((errors_px < tolerance_px).mean())
    return Registration(affine, anchors_px[inliers], residuals_px[inliers], WINDOW_PX / scale, agreement)


def _match_windows(fixed: Plane, moving: Plane) -> tuple[Points, Points]:
    """Return the center of each window with edges in both images, and the offset of its best match."""
    centers, shifts = [], []
    corners = range(SEARCH_RADIUS_PX, len(fixed) - WINDOW_PX - SEARCH_RADIUS_PX + 1, WINDOW_PX // 3)
    for top in corners:
        for left in corners:
            window = fixed[top : top + WINDOW_PX, left : left + WINDOW_PX]
            search_area = moving[
                top - SEARCH_RADIUS_PX : top + WINDOW_PX + SEARCH_RADIUS_PX,
                left - SEARCH_RADIUS_PX : left + WINDOW_PX + SEARCH_RADIUS_PX,
            ]
            if min(window.std(), search_area.std()) > 0.15:
                peak = cv2.minMaxLoc(cv2.matchTemplate(search_area, window, cv2.TM_CCOEFF_NORMED))[3]
                centers.append((left + WINDOW_PX / 2, top + WINDOW_PX / 2))
                shifts.append(np.array(peak) - SEARCH_RADIUS_PX)
    return np.array(centers), np.array(shifts)


def _apply_affine(affine: Affine, points: Points) -> Points:
    return points @ affine[:2, :2].T + affine[:2, 2]
