"""Selects the client for a destination's protocol."""

from lymph_dicom.config.destination import Destination
from lymph_dicom.net import mllp
from lymph_dicom.net.base import PacsClient
from lymph_dicom.net.connection import PeerConnection
from lymph_dicom.net.dicomweb import DicomWebClient
from lymph_dicom.net.dimse import DimseClient


def create_pacs_client(connection: PeerConnection) -> PacsClient:
    return DicomWebClient(connection) if connection.destination.is_web else DimseClient(connection)


def check_destination(destination: Destination, own_ae_title: str) -> None:
    """Try `destination` with a C-ECHO, an empty QIDO-RS query or an MLLP connection. Raises PeerError."""
    connection = PeerConnection(destination, own_ae_title)
    if destination.is_hl7:
        mllp.check_connection(connection)
    else:
        create_pacs_client(connection).check_connection()
