"""Which received instances count as coming from a destination, and so are not forwarded to it."""

import pytest

from lymph_dicom.config.destination import Destination


@pytest.mark.parametrize(
    ("address", "calling_ae", "sender_address", "expected"),
    [
        ("PACS@192.0.2.5:104", "PACS", "192.0.2.5", True),
        ("PACS@192.0.2.5:104", "PACS", "::ffff:192.0.2.5", True),
        ("PACS@192.0.2.5:104", "PACS", "192.0.2.6", False),
        ("PACS@192.0.2.5:104", "SCANNER", "192.0.2.5", False),
        ("PACS@[2001:DB8:0::1]:104", "PACS", "2001:db8::1", True),
        ("PACS@pacs.example:104", "PACS", "192.0.2.5", True),
        ("PACS@pacs.example:104", "SCANNER", "192.0.2.5", False),
        ("PACS@pacs.example:104", "PACS", "other.example", False),
        ("PACS@pacs.example:104", "PACS", "review page", False),
        ("https://pacs.example/web", "WADO-RS", "https://pacs.example/web", True),
        ("https://pacs.example/web", "WADO-RS", "https://other.example/web", False),
    ],
)
def test_destination_is_sender_compares_title_and_address(address, calling_ae, sender_address, expected):
    assert Destination(address=address).is_sender(calling_ae, sender_address) == expected
