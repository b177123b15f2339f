"""A mock PACS on the loopback interface, which writes received instances to a directory."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydicom import Dataset, dcmread
from pydicom.uid import (
    Comprehensive3DSRStorage,
    EncapsulatedPDFStorage,
    MicroscopyBulkSimpleAnnotationsStorage,
    SegmentationStorage,
    VLWholeSlideMicroscopyImageStorage,
)
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

INSTANCE_TYPES = {
    SegmentationStorage: "seg",
    Comprehensive3DSRStorage: "sr",
    MicroscopyBulkSimpleAnnotationsStorage: "ann",
    EncapsulatedPDFStorage: "pdf",
    VLWholeSlideMicroscopyImageStorage: "slide",
}


class MockPacs:
    """A storage SCP that listens inside a `with` block. Like a real PACS, it keeps one copy per instance."""

    def __init__(
        self, directory: Path, port: int = 0, sop_classes: Sequence[str] = tuple(INSTANCE_TYPES)
    ) -> None:
        self.directory = directory
        self.port = port
        self.received: list[str] = []  # the instance UID of every C-STORE, including duplicates
        self._entity = AE("PACS")
        self._entity.maximum_pdu_size = 1 << 20
        # Explicit VR comes first, so that objects arrive as they were written.
        syntaxes = sorted(ALL_TRANSFER_SYNTAXES, key=lambda uid: uid != "1.2.840.10008.1.2.1")
        for sop_class in (Verification, *sop_classes):
            self._entity.add_supported_context(sop_class, syntaxes)

    def __enter__(self) -> Self:
        self.directory.mkdir(parents=True, exist_ok=True)
        handlers: list[evt.EventHandlerType] = [(evt.EVT_C_STORE, self._handle_store)]
        server = self._entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)
        assert server is not None
        self.port = server.server_address[1]
        return self

    def __exit__(self, *_: object) -> None:
        self._entity.shutdown()

    @property
    def address(self) -> str:
        """The address in the format of the `pacs` setting."""
        return f"PACS@127.0.0.1:{self.port}"

    def list_paths(self, instance_type: str = "*") -> list[Path]:
        """Return the complete files of `instance_type` (a value of INSTANCE_TYPES, or all), oldest first."""
        return sorted(self.directory.glob(f"{instance_type}-*.dcm"), key=lambda path: path.stat().st_mtime_ns)

    def read_datasets(self, instance_type: str = "*") -> list[Dataset]:
        return [dcmread(path) for path in self.list_paths(instance_type)]

    def _handle_store(self, event: evt.Event) -> int:
        uid = str(event.file_meta.MediaStorageSOPInstanceUID)
        instance_type = INSTANCE_TYPES.get(event.context.abstract_syntax, "other")
        path = self.directory / f"{instance_type}-{hashlib.sha256(uid.encode()).hexdigest()[:16]}.dcm"
        partial_path = path.with_suffix(f".{event.assoc.ident}.part")
        partial_path.write_bytes(event.encoded_dataset())
        partial_path.replace(path)
        self.received.append(uid)
        return 0
