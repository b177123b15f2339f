"""How long the worklist, its search, QIDO-RS and the metrics take on many synthetic cases, in SQLite."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.web import create_http_client, fill_worklist, run_web_only

REQUESTS = {
    "worklist": "/",
    "search for one patient": "/?search=ÖZTÜRK+dog54321",
    "search that finds nothing": "/?search=nobody",
    "state that no slide is in": "/?state=skipped",
    "verdict that no slide has": "/?verdict=indeterminate",
    "QIDO-RS, 100 studies": "/dicomweb/studies?limit=100&ModalitiesInStudy=SM",
    "QIDO-RS, by patient ID": "/dicomweb/studies?PatientID=P-7",
    "QIDO-RS, one study's series": "/dicomweb/studies/2.25.7/series",
    "metrics": "/metrics",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    cases = parser.parse_args().cases
    with (
        tempfile.TemporaryDirectory() as directory,
        run_web_only(Path(directory), http_port=0) as (server, database),
    ):
        fill_worklist(database, cases)
        client = create_http_client(server.url, server.token)
        print(f"{cases:,} cases; the median of 5 requests")
        for label, address in REQUESTS.items():
            times_s = []
            for _ in range(5):
                started = time.perf_counter()
                client.get(address).raise_for_status()
                times_s.append(time.perf_counter() - started)
            print(f"{label:32}{1000 * median(times_s):6.0f} ms")


if __name__ == "__main__":
    main()
