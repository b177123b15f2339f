"""C-STORE status codes, and the exceptions that carry them."""

from pydicom import Dataset

SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700
DATASET_MISMATCH = 0xA900
MALFORMED_DATASET = 0xC000
# Not 0x0111 (Duplicate SOP Instance): senders take that to mean that their instance is stored.
UID_IN_USE = 0xC001
TOO_LARGE = 0xC002
MAX_ERROR_COMMENT_LENGTH = 64


class StoreError(Exception):
    """An instance is rejected. The sender gets `status` and `cause`; the logs also get `hint`."""

    def __init__(self, status: int, cause: str, hint: str) -> None:
        super().__init__(f"{cause}. {hint}.")
        self.status = status
        self.cause = cause

    def build_response(self) -> Dataset:
        response = Dataset()
        response.Status = self.status
        response.ErrorComment = self.cause[:MAX_ERROR_COMMENT_LENGTH]
        return response


class MalformedDatasetError(StoreError):
    def __init__(self, cause: str) -> None:
        super().__init__(MALFORMED_DATASET, cause, "Export the instance again from the scanner or viewer")


class WriteError(StoreError):
    def __init__(self, error: OSError) -> None:
        hint = "Check the disk of the data directory, then send the instance again"
        super().__init__(OUT_OF_RESOURCES, f"Cannot write the instance: {error.strerror}", hint)
