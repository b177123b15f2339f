"""Slides and ROI files for tests. The DICOM files are built by highdicom, independently of the product."""

import json

import highdicom as hd
import numpy as np
import pytest
from pydicom.sr.coding import Code

from lymph_dicom.demo.slide_writer import write_slide
from lymph_dicom.roi.reader import read_regions
from lymph_dicom.slides.base import Level, SlideReader
from lymph_dicom.slides.factory import open_slide
from lymph_dicom.slides.resampling import PyramidReader

PINK = np.full((512, 768, 3), (230, 160, 200), np.uint8)
TISSUE = Code("85756007", "SCT", "Tissue")


class BlankSlide(SlideReader):
    """A slide of any size, for tests that need no pixels."""

    def __init__(self, width=4000, height=3000, mpp=0.5, name="blank.svs", **properties):
        self.levels = [Level(width, height, *np.broadcast_to(mpp, 2))]
        self.name, self.properties = name, properties

    def read_region(self, box, mpp):
        return np.full((box.height, box.width, 3), 255, np.uint8)

    def close(self):
        pass


def make_square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side], [left, top]]


def make_feature(*rings, **properties):
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": rings},
        "properties": properties,
    }


def save_roi(path, content):
    if hasattr(content, "save_as"):
        content.save_as(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def list_areas(selection):
    return [region.shape_um.area for region in selection.regions]


def get_read_error(error_type, paths, slide, labels=()):
    """Assert that reading `paths` raises `error_type`, and return the message."""
    with pytest.raises(error_type) as error_info:
        read_regions(paths, slide, labels)
    return str(error_info.value)


def make_dicom_slide(directory, name="slide.dcm", **options):
    """768 × 512 pixels of 0.5 µm, rotated and offset from the origin."""
    options = {"orientation": (0, 1, 0, -1, 0, 0), "origin_mm": (20.0, 40.0)} | options
    dataset = write_slide(directory / name, PINK, 0.5, **options)
    return dataset, open_slide([directory / name])


def to_mm(image, ring_px):
    return hd.spatial.ImageToReferenceTransformer.for_image(image, for_total_pixel_matrix=True)(
        np.array(ring_px, float)
    )


def make_region_3d(image, ring_px, graphic_type="POLYGON"):
    return hd.sr.ImageRegion3D(graphic_type, to_mm(image, ring_px), image.FrameOfReferenceUID)


def make_region_2d(image, ring_px, graphic_type="POLYLINE", origin="VOLUME", frames=None):
    source = hd.sr.SourceImageForRegion(image.SOPClassUID, image.SOPInstanceUID, frames)
    return hd.sr.ImageRegion(graphic_type, np.array(ring_px, float), source, origin)


def make_group(region, finding=TISSUE, name="ROI #1", uid=None, **options):
    tracking = hd.sr.TrackingIdentifier(uid or hd.UID(), name)
    return hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        tracking, region, finding_type=finding, **options
    )


def make_report(image, *groups, person=True, **options):
    observer = hd.sr.ObserverContext(
        Code("121006", "DCM", "Person"), hd.sr.PersonObserverIdentifyingAttributes("Test^Observer")
    )
    device = hd.sr.ObserverContext(
        Code("121007", "DCM", "Device"), hd.sr.DeviceObserverIdentifyingAttributes(hd.UID())
    )
    context = hd.sr.ObservationContext(observer if person else None, device)
    content = hd.sr.MeasurementReport(context, Code("112703", "DCM", "Whole Slide Imaging"), list(groups))
    return hd.sr.Comprehensive3DSR([image], content, hd.UID(), 1, hd.UID(), 1, "Viewer", **options)


def make_ann(image, graphic_type, shapes, coordinates="2D", label="Tumour", generation="MANUAL", **options):
    algorithm = hd.AlgorithmIdentificationSequence("Finder", Code("123110", "DCM", "AI"), "1")
    shapes = [np.array(shape, float) for shape in shapes]
    group = hd.ann.AnnotationGroup(
        1, hd.UID(), label, TISSUE, TISSUE, graphic_type, shapes, generation,
        None if generation == "MANUAL" else algorithm,
    )  # fmt: skip
    return hd.ann.MicroscopyBulkSimpleAnnotations(
        [image], coordinates, [group], hd.UID(), 1, hd.UID(), 1, "Lab", "Viewer", "1", "1", **options
    )


def make_imagescope_region(ring, **attributes):
    attribute_text = " ".join(f'{name}="{value}"' for name, value in attributes.items())
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in ring)
    return f"<Region {attribute_text}><Vertices>{vertices}</Vertices></Region>"


def make_imagescope_xml(*layers, mpp=0.5):
    body = "".join(
        f'<Annotation Name=""><Regions>{"".join(layer)}</Regions></Annotation>' for layer in layers
    )
    return f'<Annotations MicronsPerPixel="{mpp}">{body}</Annotations>'


def make_asap_xml(ring, kind="Polygon", name="Annotation 0", group="None"):
    points = "".join(f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in enumerate(ring))
    return (
        f'<ASAP_Annotations><Annotations><Annotation Name="{name}" Type="{kind}" PartOfGroup="{group}">'
        f"<Coordinates>{points}</Coordinates></Annotation></Annotations></ASAP_Annotations>"
    )


def make_ndpa_xml(ring_nm):
    points = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in ring_nm)
    return (
        '<annotations><ndpviewstate><annotation type="freehand"><closed>1</closed>'
        f"<pointlist>{points}</pointlist></annotation></ndpviewstate></annotations>"
    )


class RepeatingSlide(PyramidReader):
    """A single level that tiles one square of 0.5 µm pixels, and counts the pixels read."""

    name = "repeating"

    def __init__(self, pixels, side_px):
        self.levels, self.pixels, self.pixels_read = [Level(side_px, side_px, 0.5, 0.5)], pixels, 0

    def _read_level(self, level, box):
        self.pixels_read += box.width * box.height
        rows = self.pixels.take(range(box.top, box.bottom), axis=0, mode="wrap")
        return rows.take(np.arange(box.left, box.right) % len(self.pixels), axis=1)

    def close(self):
        pass
