"""The interface that the DIMSE and DICOMweb clients share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from lymph_dicom.net.errors import PeerMessage
from storescp.storage import InstanceStore

ASSUMED_SERIES_BYTES = 4e9  # sets the deadline of a retrieval, because no query returns a size


class OutgoingFile(NamedTuple):
    path: Path
    size_bytes: int
    sop_class_uid: str
    sop_instance_uid: str
    transfer_syntax_uid: str


QueryLevel = Literal["STUDY", "SERIES", "IMAGE"]
# Takes DICOM keywords with values to match, where "" only requests the attribute. Returns the same keywords.
FindFunction = Callable[[QueryLevel, Mapping[str, str]], list[dict[str, str]]]
StoreFunction = Callable[[OutgoingFile], PeerMessage]


class PacsClient(Protocol):
    """Requests to one destination. Each ends within its deadline, and raises PeerError on failure."""

    def check_connection(self) -> None:
        """Send a request that changes nothing."""

    def open_store_session(self, files: Sequence[OutgoingFile]) -> AbstractContextManager[StoreFunction]:
        """Yield a function that sends one of `files` and returns the peer's warning, if any."""

    def open_query_session(self) -> AbstractContextManager[FindFunction]:
        """Yield a function that runs a hierarchical query."""

    def retrieve_series(self, study_uid: str, series_uid: str, instance_store: InstanceStore) -> None:
        """Request one series. The caller must check which of its instances were stored."""
