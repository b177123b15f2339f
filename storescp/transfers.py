"""The open transfers, which extend the quiet period of the slides that they may continue."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from db.models import Instance


@dataclass(eq=False)
class Transfer:
    """An association that is sending instances, or the retrieval of a series."""

    sender_name: str = ""
    last_uid: str | None = None  # the instance that it stored last, or the series that it retrieves

    def can_continue(self, instance: Instance) -> bool:
        """Return whether the next instance of this transfer is likely to be of the slide of `instance`."""
        if self.last_uid is None:
            return self.sender_name == instance.calling_ae
        return self.last_uid in (instance.sop_instance_uid, instance.series_uid)


class TransferRegistry:
    """Thread-safe, because each operation on the set is atomic."""

    def __init__(self) -> None:
        self._transfers: set[Transfer] = set()

    @contextmanager
    def register_transfer(self, transfer: Transfer) -> Iterator[None]:
        self._transfers.add(transfer)
        try:
            yield
        finally:
            self._transfers.discard(transfer)

    def list_transfers(self) -> list[Transfer]:
        """Return copies of the open transfers."""
        return [replace(transfer) for transfer in self._transfers.copy()]
