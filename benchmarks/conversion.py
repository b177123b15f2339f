"""Converts one SVS file with `lymph-dicom convert` and with wsidicomizer, and copies it for reference.

The file is synthetic: the JPEG tiles of a real Aperio slide, repeated to the size of a typical 20x scan.
It is read from the page cache. `convert` syncs its output, so the other outputs are synced too.
Requires LYMPH_DICOM_TEST_DATA, and wsidicomizer on the PATH.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import tifffile

REPEATS = 3
TILE_PX = 240


def write_source(path: Path, width: int, height: int) -> None:
    with tifffile.TiffFile(
        Path(os.environ["LYMPH_DICOM_TEST_DATA"], "slides/vendor/cmu-1-small-region.svs")
    ) as tiff:
        page = tiff.pages.first
        tiles = [tile for tile, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts)]
        common = {"description": page.description, "metadata": None, "photometric": "rgb"}
        tables, thumbnail = page.jpegtables, tiff.pages[1].asarray()
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for factor in (1, 4, 16):
            shape = height // factor, width // factor, 3
            tile_count = -(-shape[0] // TILE_PX) * -(-shape[1] // TILE_PX)
            tiff.write(
                islice(cycle(tiles), tile_count),
                shape=shape,
                dtype="uint8",
                tile=(TILE_PX, TILE_PX),
                compression="jpeg",
                compressionargs={"outcolorspace": "rgb"},
                jpegtables=tables,
                **common,
            )
            if factor == 1:
                tiff.write(thumbnail, **common)


def measure_command(command: list[object], output_directory: Path) -> tuple[float, float, float]:
    """Return the wall time and CPU time in seconds, and the peak memory in MB, of the fastest run."""
    runs = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed.")
        runs.append((time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
        shutil.rmtree(output_directory)
    return min(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(80_000, 60_000), metavar=("WIDTH", "HEIGHT"))
    size = parser.parse_args().size
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "slide.svs"), Path(directory, "output")
        write_source(source, *size)
        size_mb = source.stat().st_size / 1e6
        print(f"{size[0]:,} × {size[1]:,} px, {size_mb:,.0f} MB")
        commands = {
            "lymph-dicom": [sys.executable, "-m", "lymph_dicom", "convert", source, "--out", output],
            "wsidicomizer and sync": [
                "sh",
                "-c",
                'wsidicomizer -i "$0" -o "$1" && sync "$1"/*',
                source,
                output,
            ],
            "cp and sync": [
                "sh",
                "-c",
                'mkdir "$1" && cp --reflink=never "$0" "$1" && sync "$1"/*',
                source,
                output,
            ],
        }
        baseline_s = None
        for name, command in commands.items():
            wall_s, cpu_s, memory_mb = measure_command(command, output)
            baseline_s = baseline_s or wall_s
            print(
                f"{name}: {wall_s:.1f} s ({wall_s / baseline_s:.1f} times lymph-dicom's), "
                f"{size_mb / wall_s:.0f} MB/s, {cpu_s:.1f} CPU s, peak {memory_mb:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
