"""Files are the service's own, and its log names no patient."""

import os
import stat

import pytest

from db.states import IssueCode
from tests.support.service import ServiceProcess, make_phantom_slide, make_roi_report


@pytest.mark.filterwarnings("ignore:The PN component length")
def test_service_files_are_private_and_log_has_no_free_text_or_secrets(tmp_path, pacs):
    name = "Featherstonehaugh^" + "Rex" * 30  # too long for DICOM, which libraries complain of by quoting it
    image = make_phantom_slide(PatientName=name, ContainerIdentifier="A\nERROR forged")
    too_coarse = make_phantom_slide(1, PatientName=name, ContainerIdentifier="A\nERROR forged")
    web = {"address": f"http://127.0.0.1:{pacs.port}/dicom", "username": "ada", "password": "hunter2"}
    settings = {"pacs": pacs.address, "destinations": {"web": web}, "log_level": "debug", "quiet_period": 0}
    umask = os.umask(0)
    try:
        with ServiceProcess(tmp_path, **settings) as service:
            service.send(image, make_roi_report(image), make_roi_report(image, PatientID="other"), too_coarse)
            service.send(outside := make_phantom_slide(ContainerIdentifier="Featherstonehaugh"))
            service.send(make_roi_report(outside, (900, 900, 999, 999), label="Mrs Featherstonehaugh"))
            service.wait_until_idle(deliveries=False)
            assert "Featherstonehaugh" in service.list_runs(outside)[-1].message
            assert service.list_runs(image)[0].state == "done"
            modes = {
                path: stat.S_IMODE(path.stat().st_mode)
                for path in (service.data_dir, *service.data_dir.rglob("*"))
            }
            service.stop()
    finally:
        os.umask(umask)

    assert len(modes) > 15
    assert [path for path, mode in modes.items() if mode & 0o077] == []
    assert IssueCode.RESOLUTION_TOO_LOW in service.log
    assert [word for word in ("Featherstone", "hunter2", "\nERROR forged") if word in service.log] == []
