"""CPU time of each output writer, and of the SEG and SR writers against highdicom.

The nuclei are synthetic circles on a sparse 100,000² slide. Times are CPU seconds, to a file on disk.
"""

import resource
import tempfile
import time
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import shapely

from lymph_dicom.outputs.dicom.codes import PROCEDURE
from lymph_dicom.outputs.types import OutputType
from lymph_dicom.outputs.writer import write_outputs
from lymph_dicom.roi.types import Region
from tests.support.results import make_nuclear_result, open_blank_slide

FIELD_UM = 256
PITCH_UM = 6.9  # about 1,400 nuclei a field


def measure_cpu_seconds(function, *arguments, repeats=3):
    def measure_once():
        start = time.process_time()
        function(*arguments)
        return time.process_time() - start

    return min(measure_once() for _ in range(repeats))


def make_fields(count):
    corners_um = [1000 + 1031 * index for index in range(count)]
    return [
        Region(shapely.box(offset, offset, offset + FIELD_UM, offset + FIELD_UM), "Field")
        for offset in corners_um
    ]


def measure_highdicom_seg_seconds(header, directory):
    """For the same sparse tiles, which it is given already painted."""
    actual = pydicom.dcmread(directory / "seg.dcm")
    tiles, positions = {}, {}
    for frame, pixels in zip(actual.PerFrameFunctionalGroupsSequence, actual.pixel_array, strict=True):
        (position,), (segment,) = frame.PlanePositionSlideSequence, frame.SegmentIdentificationSequence
        corner = position.ColumnPositionInTotalImagePixelMatrix, position.RowPositionInTotalImagePixelMatrix
        tiles[corner] = tiles.get(corner, 0) + pixels * np.uint8(segment.ReferencedSegmentNumber)
        positions[corner] = hd.PlanePositionSequence.from_sequence(frame.PlanePositionSlideSequence)
    masks = np.stack(list(tiles.values()))
    segments = [hd.seg.SegmentDescription.from_dataset(segment) for segment in actual.SegmentSequence]

    def write_segmentation():
        identity = hd.UID(), 1, hd.UID(), 1, "Peer", "Peer", "1", "1"
        seg = hd.seg.Segmentation(
            [header], masks, "BINARY", segments, *identity, plane_positions=list(positions.values())
        )
        seg.save_as(directory / "peer.dcm")

    return measure_cpu_seconds(write_segmentation)


def measure_highdicom_sr_seconds(header, directory):
    """Build and save the same measurement groups with highdicom's templates."""
    report = hd.sr.srread(directory / "sr.dcm").content
    contents = [
        (
            group.roi,
            group.finding_type,
            [(item.name, item.value, item.unit) for item in group.get_measurements()],
        )
        for group in report.get_planar_roi_measurement_groups()
    ]

    def write_report():
        groups = [
            hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
                hd.sr.TrackingIdentifier(hd.UID(), "Peer"),
                region,
                finding_type=finding,
                measurements=[hd.sr.Measurement(*measurement) for measurement in measurements],
            )
            for region, finding, measurements in contents
        ]
        content = hd.sr.MeasurementReport(hd.sr.ObservationContext(), PROCEDURE, groups)
        hd.sr.Comprehensive3DSR([header], content, hd.UID(), 1, hd.UID(), 1, "Peer").save_as(
            directory / "peer.dcm"
        )

    return measure_cpu_seconds(write_report)


def report_writer_costs(name, result, directory, repeats):
    seconds = {
        output: measure_cpu_seconds(write_outputs, result, directory, [output], repeats=repeats)
        for output in OutputType
    }
    costs = ", ".join(f"{output} {duration_s:.2f}" for output, duration_s in seconds.items())
    print(f"{name}, {len(result.objects.outlines):,} nuclei: {costs}")
    return seconds


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with open_blank_slide(directory / "slide.dcm", size_px=(100_000, 100_000)) as slide:
            large = [Region(shapely.box(3000, 3000, 8000, 8000), "Large")]
            report_writer_costs(
                "A 20,000² ROI",
                make_nuclear_result(slide, large, 7.07, vertex_count=40),
                directory,
                repeats=1,
            )
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"  Peak memory, with the result itself: {peak_mb:.0f} MB")
            report_writer_costs(
                "One field",
                make_nuclear_result(slide, make_fields(1), PITCH_UM, vertex_count=40),
                directory,
                repeats=3,
            )
            sixteen = make_nuclear_result(slide, make_fields(16), PITCH_UM, vertex_count=40)
            seconds = report_writer_costs("Sixteen fields", sixteen, directory, repeats=3)
            write_outputs(sixteen, directory, ["seg", "sr"])
            for output, measure_peer in (
                ("seg", measure_highdicom_seg_seconds),
                ("sr", measure_highdicom_sr_seconds),
            ):
                peer_s = measure_peer(slide.levels[0].headers[0], directory)
                print(f"  highdicom's {output}: {peer_s:.2f}, {peer_s / seconds[output]:.1f} times as long")


if __name__ == "__main__":
    main()
