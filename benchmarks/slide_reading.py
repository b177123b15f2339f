"""Opens a DICOM slide and reads one 1024² JPEG field, against OpenSlide and, if installed, wsidicom.

The slides are synthetic, with every frame present, and are read from the page cache. Background frames
are padded so that the large slide's file is about 1 GB.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openslide

from lymph_dicom.demo.phantom import draw_phantom
from lymph_dicom.geometry.types import PixelBox
from lymph_dicom.slides.dicom.frames import FrameReader
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.icc import convert_to_srgb
from tests.support.huge_slide import write_huge_slide
from tests.support.slides import make_linear_rgb_profile

MPP, FIELD_PX, REPEATS = 0.25, 1024, 3
SLIDES = {
    "2,048², TILED_FULL": {"side_px": 2048},
    "100,000², TILED_FULL": {},
    "100,000², no offset table": {"table": False},
    "100,000², sparse": {"sparse": True},
}


def read_with_lymph_dicom(path: Path, corner_px: int, mpp: float = MPP) -> np.ndarray:
    with open_slide([path]) as slide:
        start = round(corner_px * MPP / mpp)
        return slide.read_region(PixelBox(start, start, FIELD_PX, FIELD_PX), mpp)


def read_with_openslide(path: Path, corner_px: int) -> np.ndarray:
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((corner_px, corner_px), 0, (FIELD_PX, FIELD_PX)).convert("RGB"))


def read_with_wsidicom(path: Path, corner_px: int) -> np.ndarray:
    from wsidicom import WsiDicom

    with WsiDicom.open(path) as slide:
        return np.asarray(slide.read_region((corner_px, corner_px), 0, (FIELD_PX, FIELD_PX)))


def measure_best_ms(operation: Callable[[], object]) -> float:
    """Return the shortest of REPEATS runs of `operation`, stopping early after 5 s."""
    times_s: list[float] = []
    while len(times_s) < REPEATS and sum(times_s) < 5:
        start = time.perf_counter()
        operation()
        times_s.append(time.perf_counter() - start)
    return 1000 * min(times_s)


def compare_with_peer(
    peer: Callable[[Path, int], np.ndarray], path: Path, corner_px: int, baseline_ms: float
) -> str:
    expected = read_with_lymph_dicom(path, corner_px).astype(int)

    def read() -> None:
        pixels.append(peer(path, corner_px))

    pixels: list[np.ndarray] = []
    try:
        peer_ms = measure_best_ms(read)
    except Exception as error:
        return f"fails ({type(error).__name__})"
    agreement = "" if np.abs(pixels[0] - expected).mean() < 2 else ", other pixels"
    return f"{peer_ms:,.0f} ms ({peer_ms / baseline_ms:.1f} times ours{agreement})"


def main() -> None:
    peers = {"OpenSlide": read_with_openslide} | (
        {"wsidicom": read_with_wsidicom} if find_spec("wsidicom") else {}
    )
    pixels = draw_phantom(1280, MPP, 6).pixels
    for name, options in SLIDES.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "slide.dcm")
            corner = 512 if "side_px" in options else 256 * 300
            write_huge_slide(path, pixels, MPP, (corner, corner), background_bytes=7000, **options)
            corner_px = corner + 100  # off the tile grid, so 25 tiles are decoded
            baseline_ms, resampled_ms = (
                measure_best_ms(partial(read_with_lymph_dicom, path, corner_px, mpp)) for mpp in (MPP, 0.2527)
            )
            frames = FrameReader(path)
            frame_ms = measure_best_ms(partial(frames.read, frames.count - 1))
            print(
                f"{name}: {baseline_ms:.0f} ms; resampled {resampled_ms:.0f} ms; one frame {frame_ms:.3f} ms"
            )
            for peer, read in peers.items():
                print(f"  {peer}: {compare_with_peer(read, path, corner_px, baseline_ms)}", flush=True)
    profile = make_linear_rgb_profile()
    icc_ms = measure_best_ms(partial(convert_to_srgb, pixels[:FIELD_PX, :FIELD_PX], profile))
    print(f"A matrix ICC profile adds {icc_ms:.0f} ms to a field.")


if __name__ == "__main__":
    main()
