"""Selection of the sharpest focal plane of an MRXS slide, of which OpenSlide reads only the first.

Index.dat has a table with a record for each combination of the hierarchies in Slidedat.ini, the first
hierarchy varying fastest. OpenSlide reads the table's first records. A temporary copy of Index.dat whose
table pointer is advanced therefore makes it read another plane. The slide's own files are not changed.
"""

import math
import struct
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import openslide

from lymph_dicom.geometry.types import Rgb
from lymph_dicom.slides.errors import CorruptSlideError, UnsupportedFormatError
from lymph_dicom.slides.focus import UNREAD_PLANES_NOTE, FocalStack, PatchGrid, format_plane_note
from lymph_dicom.slides.formats import list_slide_files
from lymph_dicom.slides.openslide_reader import OpenSlideReader, get_scanned_box, open_handle
from lymph_dicom.slides.validation import MAX_FOCAL_PLANES, validate_limit

_FOCUS_HIERARCHY = "Microscope focus level"
_VERSION_LENGTH = 5  # Index.dat starts with a version, the slide ID and the table pointer
_POINTER = struct.Struct("<i")


class _PlaneReader(OpenSlideReader):
    """Reads the plane whose records start at `first_record`, through a directory of links."""

    def __init__(
        self, path: Path, slide_id: str, index_name: str, first_record: int, mpp: float | None
    ) -> None:
        self._directory = TemporaryDirectory(prefix="lymph-dicom-")
        link = Path(self._directory.name, path.name)
        link.with_suffix("").mkdir()
        for file in list_slide_files(path.absolute()):
            target = link if file == path.absolute() else link.with_suffix("") / file.name
            if file.name == index_name:
                index, offset = bytearray(file.read_bytes()), _VERSION_LENGTH + len(slide_id)
                _POINTER.pack_into(
                    index, offset, _POINTER.unpack_from(index, offset)[0] + _POINTER.size * first_record
                )
                target.write_bytes(index)
            else:
                target.symlink_to(file)
        try:
            super().__init__(link, open_handle(link), mpp)
        except UnsupportedFormatError as error:
            self._directory.cleanup()
            raise CorruptSlideError(str(error)) from error

    def close(self) -> None:
        super().close()
        self._directory.cleanup()


def open_mirax(path: Path, handle: openslide.OpenSlide, mpp: float | None) -> OpenSlideReader:
    """Return a reader for the sharpest plane of the slide at `path`, which `handle` has open."""
    reader = OpenSlideReader(path, handle, mpp)
    hierarchy = {key.removeprefix("mirax.HIERARCHICAL."): value for key, value in reader.properties.items()}
    names = [hierarchy.get(f"HIER_{number}_NAME") for number in range(int(hierarchy["HIER_COUNT"]))]
    if _FOCUS_HIERARCHY not in names:
        return reader
    *inner_counts, plane_count = (
        int(hierarchy.get(f"HIER_{number}_COUNT", 1)) for number in range(names.index(_FOCUS_HIERARCHY) + 1)
    )
    if plane_count < 2:
        return reader
    validate_limit(path.name, "focal planes", plane_count, MAX_FOCAL_PLANES, "Export fewer planes.")
    slide_id, grid = (
        reader.properties["mirax.GENERAL.SLIDE_ID"],
        PatchGrid(get_scanned_box(reader.properties)),
    )
    open_readers: list[_PlaneReader] = []

    @lru_cache(maxsize=1)
    def open_plane(plane: int) -> _PlaneReader:
        """Open `plane` in place of the previous one, because each handle takes tens of megabytes."""
        first_record = plane * math.prod(inner_counts)
        open_readers.append(_PlaneReader(path, slide_id, hierarchy["INDEXFILE"], first_record, mpp))
        while len(open_readers) > 1:
            open_readers.pop(0).close()
        return open_readers[0]

    def read_patch(plane: int, index: int) -> Rgb:
        return open_plane(plane).read_region(grid.get_box(index), reader.levels[0].mpp_x)

    stack = FocalStack(plane_count, grid.patch_count, read_patch)
    # Different content would mean that the table has another layout.
    if not (stack.is_complete and stack.has_same_content()):
        for plane_reader in open_readers:
            plane_reader.close()
        reader.notes = [*reader.notes, UNREAD_PLANES_NOTE]
        return reader
    reader.close()
    sharpest = open_plane(index := stack.select_sharpest_plane())
    sharpest.notes = [*sharpest.notes, format_plane_note(plane_count, index)]
    return sharpest
