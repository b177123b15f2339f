"""A storage SCP on stock pynetdicom, in its fastest documented configuration: a peer of receive.py.

Usage: pynetdicom_receiver.py PORT DIRECTORY. It syncs each file, but validates and records nothing.
"""

import os
import sys
import tempfile
from pathlib import Path

from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, _config, evt
from pynetdicom.sop_class import Verification, VLWholeSlideMicroscopyImageStorage


def handle_store(event, directory):
    path = event.dataset_path.replace(directory / event.request.AffectedSOPInstanceUID)
    for synced_path in (path, directory):
        descriptor = os.open(synced_path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    return 0


def main():
    port, directory = int(sys.argv[1]), Path(sys.argv[2])
    _config.STORE_RECV_CHUNKED_DATASET = True
    _config.LOG_HANDLER_LEVEL = "none"
    tempfile.tempdir = str(directory)  # chunks are written there, so the rename does not copy
    entity = AE()
    entity.maximum_pdu_size = 1 << 20
    entity.add_supported_context(Verification)
    entity.add_supported_context(VLWholeSlideMicroscopyImageStorage, ALL_TRANSFER_SYNTAXES)
    entity.start_server(("127.0.0.1", port), evt_handlers=[(evt.EVT_C_STORE, handle_store, [directory])])


if __name__ == "__main__":
    main()
