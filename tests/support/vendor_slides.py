"""Writers of small synthetic files in scanner vendors' formats, laid out as OpenSlide documents them."""

import re
import struct
from itertools import product

import numpy as np
import tifffile

from tests.support.slides import TILE, downsample_by_two, encode_with_pillow

JPEG_OPTIONS = {"compression": "jpeg", "compressionargs": {"level": 95}}
SCN_OFFSET_PX = 1000, 600
MRXS_OFFSET_PX = TILE, 2 * TILE


def write_svs(path, planes, description="MPP = 0.25|Date = 12/29/09|Time = 09:59:15", **options):
    """Write two levels of each of the focal `planes`, a thumbnail and a label."""
    options = {"tile": (TILE, TILE), **(options or JPEG_OPTIONS)}
    common = {"metadata": None, "description": f"Aperio Image Library v12\nsynthetic|{description}"}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(planes[0], **options, **common)
        tiff.write(planes[0][::8, ::8], **common)
        for pixels in [*planes[1:], *map(downsample_by_two, planes)]:
            tiff.write(pixels, **options, **common)
        label = np.full((40, 60, 3), (20, 200, 20), np.uint8)
        tiff.write(label, subfiletype=1, metadata=None, description="Aperio Image Library v12\nlabel 60x40")
    return path


def write_ndpi(path, planes):
    """Write each plane as one JPEG with a restart marker every 128 px. The width must be a multiple."""
    content, link_offset = bytearray(b"II*\0" + bytes(8)), 4
    for z_index, pixels in enumerate(planes):
        stream = encode_with_pillow(
            pixels, format="JPEG", quality=95, subsampling=0, restart_marker_blocks=16
        )
        scan_start = stream.index(b"\xff\xda") + 14
        starts = [scan_start, *(match.end() for match in re.finditer(rb"\xff[\xd0-\xd7]", stream))]
        height, width = pixels.shape[:2]
        tags = {
            256: ("I", [width]), 257: ("I", [height]), 258: ("H", [8, 8, 8]), 259: ("H", [7]),
            262: ("H", [6]),
            271: ("B", b"Hamamatsu\0"), 273: ("I", [len(content)]), 277: ("H", [3]), 278: ("I", [height]),
            279: ("I", [len(stream)]), 282: ("II", [40_000, 1]), 283: ("II", [40_000, 1]), 296: ("H", [3]),
            530: ("H", [1, 1]), 65420: ("I", [1]), 65421: ("f", [40]), 65422: ("i", [5_000_000]),
            65423: ("i", [-200_000]), 65424: ("i", [1000 * z_index]), 65426: ("I", starts),
        }  # fmt: skip
        content += stream + bytes(len(stream) % 2)
        entries = []
        for code, (value_format, values) in tags.items():
            data = struct.pack(f"<{len(values)}{value_format[0]}", *values)
            field = data.ljust(4, b"\0") if len(data) <= 4 else struct.pack("<I", len(content))
            field_type = {"B": 2, "H": 3, "I": 4, "II": 5, "i": 9, "f": 11}[value_format]
            entries.append(struct.pack("<HHI", code, field_type, len(values) // len(value_format)) + field)
            content += data
        struct.pack_into("<Q", content, link_offset, len(content))
        content += struct.pack("<H", len(entries)) + b"".join(entries)
        link_offset = len(content)
        content += bytes(8 + 4 * len(entries))  # the next directory's offset, and each value's high bytes
    path.write_bytes(content)
    return path


def write_scn(path, planes):
    """Write one scanned area at SCN_OFFSET_PX in a collection of 3,000 × 1,500 pixels of 250 nm."""
    height, width = planes[0].shape[:2]
    dimensions = "".join(
        f'<dimension sizeX="{width}" sizeY="{height}" r="0" z="{z}" ifd="{z}"/>' for z in range(len(planes))
    )
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        '<collection sizeX="750000" sizeY="375000"><image name="image"><creationDate>2011-05-31T09:43:06.873Z'
        f'</creationDate><device model="Leica SCN400" version="1.5"/>'
        f'<pixels sizeX="{width}" sizeY="{height}">{dimensions}</pixels>'
        f'<view sizeX="{width * 250}" sizeY="{height * 250}" offsetX="{SCN_OFFSET_PX[0] * 250}" '
        f'offsetY="{SCN_OFFSET_PX[1] * 250}"/><scanSettings><objectiveSettings><objective>40</objective>'
        "</objectiveSettings><illuminationSettings><numericalAperture>0.4</numericalAperture>"
        "<illuminationSource>"
        "brightfield</illuminationSource></illuminationSettings></scanSettings></image></collection></scn>"
    )
    resolution = {"resolution": (40_000, 40_000), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        for pixels in planes:
            tiff.write(
                pixels,
                tile=(TILE, TILE),
                description=description,
                metadata=None,
                **resolution,
                **JPEG_OPTIONS,
            )
    return path


def write_bif(path, pixels, overlap_px):
    """Write a Roche DP 200 file, whose LEFT tile joints OpenSlide rejects."""
    height, width = pixels.shape[:2]
    scan = '<iScan Magnification="40" ScanRes="0.25"/>'
    stitching = (
        f'<EncodeInfo Ver="2"><SlideStitchInfo><ImageInfo AOIScanned="1" Width="{TILE}" Height="{TILE}" '
        f'NumRows="{-(-height // TILE)}" NumCols="{-(-width // TILE)}" Pos-X="0" Pos-Y="0"><TileJointInfo '
        f'FlagJoined="1" Confidence="100" Direction="LEFT" Tile1="1" Tile2="2" OverlapX="{overlap_px}" '
        'OverlapY="0"/></ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin>'
        "</EncodeInfo>"
    )
    with tifffile.TiffWriter(path) as tiff:
        for image, description, xmp in [
            (pixels[:TILE, :TILE], "Label_Image", scan),
            (pixels, "level=0 mag=40 quality=95", stitching),
        ]:
            extratags = [(700, "B", len(xmp), xmp.encode())]
            tiff.write(
                image,
                tile=(TILE, TILE),
                description=description,
                metadata=None,
                extratags=extratags,
                **JPEG_OPTIONS,
            )
    return path


def write_mrxs(path, *planes):
    """Write focal `planes`, whose sides are multiples of TILE, at MRXS_OFFSET_PX on a larger, empty slide."""
    row_count, column_count = (side // TILE for side in planes[0].shape[:2])
    first_column, first_row = (offset // TILE for offset in MRXS_OFFSET_PX)
    grid_width, grid_height = first_column + column_count + 1, first_row + row_count + 1
    # Index.dat: the version and slide ID, two table pointers, a table with two filter records for each
    # plane, and for each plane an empty page and a page of tiles.
    data, table, pages, pages_start = b"", b"", b"", 15 + 8 * len(planes)
    for pixels in planes:
        page_start = pages_start + len(pages)
        table += struct.pack("<2i", page_start, 0)
        pages += struct.pack("<4i", 0, page_start + 8, row_count * column_count, 0)
        for row, column in product(range(row_count), range(column_count)):
            tile = pixels[row * TILE : (row + 1) * TILE, column * TILE : (column + 1) * TILE]
            stream = encode_with_pillow(tile, format="JPEG", quality=95)
            tile_index = (first_row + row) * grid_width + first_column + column
            pages += struct.pack("<4i", tile_index, len(data), len(stream), 0)
            data += stream
    path.write_bytes(encode_with_pillow(planes[0][::8, ::8], format="JPEG"))
    (directory := path.with_suffix("")).mkdir()
    (directory / "Data0000.dat").write_bytes(data)
    (directory / "Index.dat").write_bytes(b"01.02ID" + struct.pack("<2i", 15, 15) + table + pages)
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_ID=ID\nSLIDE_VERSION=01.02\nIMAGENUMBER_X={grid_width}\nIMAGENUMBER_Y={grid_height}\n"
        "OBJECTIVE_MAGNIFICATION=40\nSLIDE_CREATIONDATETIME=02/03/2020 10:00:00\n"
        "[HIERARCHICAL]\nHIER_COUNT=3\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\nHIER_0_NAME=Slide zoom level\n"
        "HIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\nNONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\n"
        "HIER_1_NAME=Slide filter level\nHIER_1_COUNT=2\n"
        f"HIER_2_NAME=Microscope focus level\nHIER_2_COUNT={len(planes)}\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL]\nIMAGE_CONCAT_FACTOR=0\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X=0.25\n"
        "MICROMETER_PER_PIXEL_Y=0.25\nIMAGE_FILL_COLOR_BGR=16777215\nIMAGE_FORMAT=JPEG\n"
        f"DIGITIZER_WIDTH={TILE}\nDIGITIZER_HEIGHT={TILE}\n"
    )
    return path
