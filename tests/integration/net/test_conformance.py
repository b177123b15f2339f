"""The conformance statement and the examples in the manual agree with the code."""

import re
import tomllib
from pathlib import Path

from pynetdicom import AE

from lymph_dicom.config.settings import Settings
from storescp.sop_classes import COMPRESSED_SYNTAXES, SLIDE_SOP_CLASS, STORAGE_SYNTAXES, UNCOMPRESSED_SYNTAXES
from tests.support.network import AE_TITLE

DOCS = Path(__file__).parents[3] / "docs"
STATEMENT = (DOCS / "conformance.md").read_text()
SOP_CLASS_ROWS = re.findall(r"^\|.*?\| (1\.2\.840[\d.]+) \|(.*)\|$", STATEMENT, re.MULTILINE)


def test_listener_accepted_contexts_match_documentation(node):
    served = {uid: not rest.endswith(" no ") for uid, rest in SOP_CLASS_ROWS}
    syntaxes = {f"1.2.840.10008.1.2{suffix}" for suffix in ["", *re.findall(r"`(\.[\d.]+)`", STATEMENT)]}
    assert served.keys() >= STORAGE_SYNTAXES.keys()
    assert syntaxes == {*UNCOMPRESSED_SYNTAXES, *COMPRESSED_SYNTAXES}

    entity = AE()
    for sop_class in served:
        entity.add_requested_context(sop_class)
    for syntax in syntaxes:
        entity.add_requested_context(SLIDE_SOP_CLASS, syntax)
    association = entity.associate("127.0.0.1", node.port, ae_title=AE_TITLE)
    rejected = {context.abstract_syntax for context in association.rejected_contexts}
    association.release()
    assert rejected == {sop_class for sop_class in served if not served[sop_class]}


def test_documented_example_configuration_loads():
    example = re.findall(r"```toml\n(.*?)```", (DOCS / "peers.md").read_text(), re.DOTALL)[0]
    assert Settings(**tomllib.loads(example)).destinations.keys() == {"main", "viewer", "lis"}
