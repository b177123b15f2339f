"""The DIMSE client: C-ECHO, C-STORE, C-FIND, C-GET and C-MOVE."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.uid import UID, ImplicitVRLittleEndian
from pynetdicom import Association, build_context, build_role, evt
from pynetdicom.sop_class import (
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
    Verification,
)

from lymph_dicom.config.destination import DicomAddress
from lymph_dicom.net.association import (
    build_uncompressed_context,
    check_response,
    open_association,
    require_sop_class,
)
from lymph_dicom.net.base import ASSUMED_SERIES_BYTES, FindFunction, OutgoingFile, QueryLevel, StoreFunction
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.errors import PeerMessage, PeerRejectedError
from lymph_dicom.utils.dicom import build_dataset
from storescp.server import handle_store
from storescp.sop_classes import SOURCE_SOP_CLASSES, STORAGE_SYNTAXES, UNCOMPRESSED_SYNTAXES
from storescp.storage import InstanceStore, Sender

MAX_CONVERSION_BYTES = 256 << 20  # the VR encoding is converted in memory


class DimseClient:
    """Implements PacsClient."""

    def __init__(self, connection: PeerConnection) -> None:
        self._connection = connection

    def check_connection(self) -> None:
        with self._open_service(Verification) as association, self._connection.enforce_deadline():
            check_response(association.send_c_echo())

    @contextmanager
    def open_store_session(self, files: Sequence[OutgoingFile]) -> Iterator[StoreFunction]:
        pairs = set()
        for file in files:
            is_convertible = file.transfer_syntax_uid in UNCOMPRESSED_SYNTAXES
            syntaxes = UNCOMPRESSED_SYNTAXES if is_convertible else (file.transfer_syntax_uid,)
            pairs |= {(file.sop_class_uid, syntax) for syntax in syntaxes}
        # One syntax per context, so that the peer cannot select one that would need transcoding.
        sorted_pairs = sorted(pairs, key=lambda pair: (pair[0], pair[1] == ImplicitVRLittleEndian, pair[1]))
        with open_association(
            self._connection, [build_context(*pair) for pair in sorted_pairs]
        ) as association:
            yield partial(self._store_file, association)

    def _store_file(self, association: Association, file: OutgoingFile) -> PeerMessage:
        with self._connection.enforce_deadline(file.size_bytes):
            return check_response(association.send_c_store(_prepare_file(association, file)))

    @contextmanager
    def open_query_session(self) -> Iterator[FindFunction]:
        with self._open_service(StudyRootQueryRetrieveInformationModelFind) as association:
            yield partial(self._find_matches, association)

    def _find_matches(
        self, association: Association, level: QueryLevel, keys: Mapping[str, str]
    ) -> list[dict[str, str]]:
        query = build_dataset(QueryRetrieveLevel=level, **keys)
        if not all(value.isascii() for value in keys.values()):
            query.SpecificCharacterSet = "ISO_IR 192"
        matches = []
        with self._connection.enforce_deadline():
            for response, match in association.send_c_find(query, StudyRootQueryRetrieveInformationModelFind):
                check_response(response)
                if match:
                    matches.append({keyword: str(match.get(keyword) or "") for keyword in keys})
        return matches

    def retrieve_series(self, study_uid: str, series_uid: str, instance_store: InstanceStore) -> None:
        query = build_dataset(
            QueryRetrieveLevel="SERIES", StudyInstanceUID=study_uid, SeriesInstanceUID=series_uid
        )
        if self._connection.destination.retrieve == "c-move":
            self._move_series(query)
        else:
            self._get_series(query, instance_store)

    def _move_series(self, query: Dataset) -> None:
        connection, sop_class = self._connection, StudyRootQueryRetrieveInformationModelMove
        with self._open_service(sop_class) as association, connection.enforce_deadline(ASSUMED_SERIES_BYTES):
            for response, _ in association.send_c_move(query, connection.own_ae_title, sop_class):
                check_response(response)

    def _get_series(self, query: Dataset, instance_store: InstanceStore) -> None:
        connection, sop_class = self._connection, StudyRootQueryRetrieveInformationModelGet
        address = DicomAddress.from_text(connection.destination.address)
        sender = Sender(address.ae_title, address.host, connection.own_ae_title)
        contexts = [
            build_context(uid, syntax) for uid in SOURCE_SOP_CLASSES for syntax in STORAGE_SYNTAXES[uid]
        ]
        with open_association(
            connection,
            [build_uncompressed_context(sop_class), *contexts],
            roles=[build_role(uid, scp_role=True) for uid in SOURCE_SOP_CLASSES],
            handlers=[(evt.EVT_C_STORE, handle_store, [instance_store, sender])],
            create_partial_file=instance_store.create_partial_file,
        ) as association:
            require_sop_class(association, sop_class)
            with connection.enforce_deadline(ASSUMED_SERIES_BYTES):
                for response, _ in association.send_c_get(query, sop_class):
                    check_response(response)

    @contextmanager
    def _open_service(self, sop_class: str) -> Iterator[Association]:
        with open_association(self._connection, [build_uncompressed_context(sop_class)]) as association:
            require_sop_class(association, sop_class)
            yield association


def _prepare_file(association: Association, file: OutgoingFile) -> Path | Dataset:
    """Return the path of `file` to stream it, or its data set if the VR encoding must be converted."""
    require_sop_class(association, file.sop_class_uid)
    accepted_syntaxes = {
        context.transfer_syntax[0]
        for context in association.accepted_contexts
        if context.abstract_syntax == file.sop_class_uid
    }
    syntax = UID(file.transfer_syntax_uid)
    if syntax in accepted_syntaxes:
        return file.path
    is_convertible = syntax in UNCOMPRESSED_SYNTAXES and file.size_bytes <= MAX_CONVERSION_BYTES
    if is_convertible and accepted_syntaxes.intersection(UNCOMPRESSED_SYNTAXES):
        return dcmread(file.path)
    message = (
        f"The destination does not accept {UID(file.sop_class_uid).name} as {syntax.name}. Enable it there."
    )
    raise PeerRejectedError(message, code="transfer-syntax")
