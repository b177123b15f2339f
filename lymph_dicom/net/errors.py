"""Failures of a request to a peer, and the classification of DIMSE status codes."""

from typing import NamedTuple

from pynetdicom.status import code_to_category

from lymph_dicom.errors import TransientError
from lymph_dicom.utils.text import escape_control_characters

PROCESSING_FAILURE, DUPLICATE_INSTANCE = 0x0110, 0x0111
# dcm4chee reports these permanent conditions within the range of Out of Resources, 0xA7xx.
DCM4CHEE_REJECTIONS = {
    0xA771: "the instance was rejected there earlier. Revoke that rejection, or run `reprocess` for new UIDs",
    0xA772: "it does not have an instance that the rejection note refers to. Remove any others manually",
    0xA773: "the rejection note refers to an instance of another SOP class. Remove the results manually",
    0xA774: "an instance in the rejection note is already rejected. Check that the others are too",
    0xA775: "it does not allow this rejection note. Remove the results manually",
    0xA776: "the retention period of the study has not expired. Remove the results manually",
    0xA777: "the instance has no patient ID. Set one with `correct`",
    0xA778: "it has this study under another patient ID. Fix the patient there, or with `correct`",
    0xA779: "it has other attributes for this patient. Fix them there, or with `correct`",
}
DUPLICATE_REJECTION_NOTE = 0xA770  # dcm4chee


class PeerMessage(NamedTuple):
    """A description of a response. `error_comment` is the peer's own text, which can name the patient."""

    summary: str = ""
    error_comment: str = ""

    @property
    def full_text(self) -> str:
        """The text for the database and the audit log. The service's log gets only `summary`."""
        if not self.error_comment:
            return self.summary
        return f"{self.summary} Details: {escape_control_characters(self.error_comment)}"


class PeerError(TransientError):
    """A request failed, and a retry may succeed. `str()` omits `error_comment`, so it is safe to log.

    `code` identifies the cause, whatever the wording of `message`. It is stored, so it must not change.
    """

    def __init__(self, message: str, *, code: str, error_comment: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.full_text = PeerMessage(message, error_comment).full_text


class PeerUnavailableError(PeerError):
    """The destination accepts no request at present."""


class PeerRejectedError(PeerError):
    """The destination is available, but rejects this object or request."""


def check_status_code(status: int, error_comment: str = "") -> PeerMessage:
    """Return the warning that `status` stands for, which is empty on success, or raise PeerError."""
    code, category = f"0x{status:04X}", code_to_category(status)
    if category in ("Success", "Pending"):
        return PeerMessage()
    # A duplicate follows a crash between sending an instance and recording the delivery.
    if category == "Warning" or status in (DUPLICATE_INSTANCE, DUPLICATE_REJECTION_NOTE):
        return PeerMessage(f"The destination answered with status {code}.", error_comment)
    if cause := DCM4CHEE_REJECTIONS.get(status):
        message = f"The destination rejected the instance with status {code}: {cause}."
        raise PeerRejectedError(message, code=code, error_comment=error_comment)
    if status >> 8 == 0xA7:
        message = f"The destination is out of resources (status {code}). Check its disk."
        raise PeerError(message, code=code, error_comment=error_comment)
    if status == PROCESSING_FAILURE:  # the peer's own failure, such as a database restart
        message = f"The destination failed with status {code}. Check its log."
        raise PeerError(message, code=code, error_comment=error_comment)
    message = f"The destination rejected the request with status {code}. Check its log."
    raise PeerRejectedError(message, code=code, error_comment=error_comment)
