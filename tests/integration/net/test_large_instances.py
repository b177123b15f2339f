"""Memory use is independent of an instance's size, when receiving and when sending."""

from db.models import Instance
from storescp.validation import compute_fingerprint
from tests.support.environment import SOAK, wait_until
from tests.support.network import AE_TITLE, read_peak_memory_mb, run_dcmtk, write_large_slide
from tests.support.service import ServiceProcess


def test_large_slide_is_received_and_forwarded_in_bounded_memory(node, tmp_path):
    size_bytes = 4.4e9 if SOAK else 300e6
    slide = write_large_slide(path := tmp_path / "large.dcm", size_bytes)
    archive = {"address": f"{AE_TITLE}@127.0.0.1:{node.port}", "send_source": True}
    with ServiceProcess(tmp_path / "service", pacs=archive, wait_for_roi=True, min_free_gb=0) as service:
        before_mb = read_peak_memory_mb(service.process.pid)
        sent = run_dcmtk("storescu", service.port, path, options=["-R", "-xy"])
        assert sent.returncode == 0, sent.stderr
        (forwarded,) = wait_until(lambda: node.list_rows(Instance), timeout_s=500)
        peak_mb = read_peak_memory_mb(service.process.pid)
        stored_path = service.data_dir / service.get_instance(slide).path
    assert forwarded.size_bytes > size_bytes
    assert compute_fingerprint(node.get_path(slide)) == compute_fingerprint(path)
    assert peak_mb < before_mb + 50
    for large in (path, stored_path, node.get_path(slide)):
        large.unlink()
