"""The values of the `kind`, `trigger`, `state` and `issue_code` columns, and the legal state transitions.

The strings are a stored format. `db.transitions` enforces the tables; staying in a state is always legal.
"""

from enum import StrEnum

REVIEW_PAGE_ADDRESS = "review page"  # `Instance.address` of an ROI that was submitted on the review page
IMPORT_ADDRESS = "import"  # of an imported slide or DICOM file
ROI_FILE_ADDRESS = "ROI file"  # of an SR that was converted from the ROI files beside an imported slide


class InstanceType(StrEnum):
    IMAGE = "image"
    ROI = "roi"
    RESULT = "result"


class Trigger(StrEnum):
    """What created a run."""

    ROI = "roi"
    NO_ROI = "no-roi"
    REPROCESS = "reprocess"
    VERIFICATION = "verification"


class InstanceState(StrEnum):
    RECEIVED = "received"  # fsynced and acknowledged, not yet indexed
    CATALOGUED = "catalogued"  # assigned to its slide
    UNMATCHED = "unmatched"  # an ROI that does not match exactly one stored slide
    IGNORED = "ignored"  # valid, but neither an image nor an ROI with regions
    UNREADABLE = "unreadable"
    WITHDRAWN = "withdrawn"  # by `withdraw`, `correct` or `delete`; never used or served again


class SlideState(StrEnum):
    ARRIVING = "arriving"  # changed since its trigger was last evaluated
    SETTLING = "settling"  # in its quiet period
    WAITING = "waiting"  # for an ROI, a level or a companion slide
    SKIPPED = "skipped"  # by a route, or because it is only a companion slide
    REFUSED = "refused"  # its trigger cannot be evaluated
    MERGED = "merged"  # part of another slide, which has its instances
    READY = "ready"  # needs no further run
    DELETED = "deleted"  # an empty row, which keeps its number from being reused


REMOVED_SLIDE_STATES = (SlideState.MERGED, SlideState.DELETED)


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"  # superseded before it finished, or its result was withdrawn


class DeliveryState(StrEnum):
    PENDING = "pending"
    SENT = "sent"  # stored, and awaiting storage commitment
    DELIVERED = "delivered"
    FAILED = "failed"
    CANCELLED = "cancelled"


class RetrievalState(StrEnum):
    PENDING = "pending"
    STARTED = "sent"
    COMPLETED = "delivered"
    FAILED = "failed"
    CANCELLED = "cancelled"


class IssueCode(StrEnum):
    """The reason that an instance, a slide, a run or an imported file has no result."""

    INSTANCE_UNREADABLE = "instance-unreadable"
    INSTANCE_IGNORED = "instance-ignored"
    ROI_SLIDE_MISSING = "roi-slide-missing"
    ROI_IDENTITY_MISMATCH = "roi-identity-mismatch"
    ROI_AMBIGUOUS = "roi-ambiguous"
    ROI_REJECTED = "roi-rejected"
    QUIET_PERIOD = "quiet-period"
    LEVEL_INCOMPLETE = "level-incomplete"
    LEVEL_PURGED = "level-purged"
    ROI_REQUIRED = "roi-required"
    COMPANION_MISSING = "companion-missing"
    COMPANION_AMBIGUOUS = "companion-ambiguous"
    COMPANION_ONLY = "companion-only"
    ROUTE_SKIPPED = "route-skipped"
    CHANGED_AFTER_VERIFICATION = "changed-after-verification"
    SLIDE_REJECTED = "slide-rejected"
    SLIDE_CORRUPT = "slide-corrupt"
    SLIDE_UNSUPPORTED = "slide-unsupported"
    PIXEL_SPACING_INVALID = "pixel-spacing-invalid"
    RESOLUTION_TOO_LOW = "resolution-too-low"
    ANALYSIS_UNAVAILABLE = "analysis-unavailable"
    WORKER_FAILED = "worker-failed"
    STORAGE_UNAVAILABLE = "storage-unavailable"
    RUN_FAILED = "run-failed"  # for any other cause
    IMPORT_UNIDENTIFIED = "import-unidentified"
    IMPORT_CONFLICT = "import-conflict"
    IMPORT_FAILED = "import-failed"


_INDEXED = {
    InstanceState.CATALOGUED,
    InstanceState.UNMATCHED,
    InstanceState.IGNORED,
    InstanceState.UNREADABLE,
}
# An instance returns to RECEIVED when its file is stored again.
INSTANCE_TRANSITIONS = {
    InstanceState.RECEIVED: {InstanceState.WITHDRAWN, *_INDEXED},
    InstanceState.UNMATCHED: {InstanceState.RECEIVED, InstanceState.WITHDRAWN, *_INDEXED},
    InstanceState.CATALOGUED: {InstanceState.RECEIVED, InstanceState.WITHDRAWN},
    InstanceState.IGNORED: {InstanceState.RECEIVED, InstanceState.WITHDRAWN},
    InstanceState.UNREADABLE: {InstanceState.RECEIVED, InstanceState.WITHDRAWN},
    InstanceState.WITHDRAWN: set(),
}

_EVALUATED = {SlideState.WAITING, SlideState.SKIPPED, SlideState.REFUSED, SlideState.READY}
# Only ARRIVING and SETTLING slides are evaluated. Reprocessing makes any other slide READY.
SLIDE_TRANSITIONS = {
    SlideState.ARRIVING: {SlideState.SETTLING, *REMOVED_SLIDE_STATES, *_EVALUATED},
    SlideState.SETTLING: {SlideState.ARRIVING, *REMOVED_SLIDE_STATES, *_EVALUATED},
    SlideState.WAITING: {SlideState.ARRIVING, *REMOVED_SLIDE_STATES, SlideState.READY},
    SlideState.SKIPPED: {SlideState.ARRIVING, *REMOVED_SLIDE_STATES, SlideState.READY},
    SlideState.REFUSED: {SlideState.ARRIVING, *REMOVED_SLIDE_STATES, SlideState.READY},
    SlideState.READY: {SlideState.ARRIVING, *REMOVED_SLIDE_STATES},
    SlideState.MERGED: {SlideState.DELETED},
    SlideState.DELETED: set(),
}

RUN_TRANSITIONS = {
    RunState.QUEUED: {RunState.RUNNING, RunState.CANCELLED},
    RunState.RUNNING: {RunState.QUEUED, RunState.DONE, RunState.FAILED, RunState.CANCELLED},
    RunState.DONE: {RunState.CANCELLED},
    RunState.FAILED: {RunState.CANCELLED},
    RunState.CANCELLED: set(),
}

# A delivery that was cancelled or failed while its object was in transit is still recorded as stored.
_STORED = {DeliveryState.SENT, DeliveryState.DELIVERED}
DELIVERY_TRANSITIONS = {
    DeliveryState.PENDING: {DeliveryState.FAILED, DeliveryState.CANCELLED, *_STORED},
    DeliveryState.SENT: {DeliveryState.PENDING, DeliveryState.FAILED, DeliveryState.CANCELLED, *_STORED},
    DeliveryState.DELIVERED: {DeliveryState.PENDING},
    DeliveryState.FAILED: {DeliveryState.PENDING, DeliveryState.CANCELLED, *_STORED},
    DeliveryState.CANCELLED: {DeliveryState.PENDING, *_STORED},
}

# A retrieval can be cancelled between its query and its start.
RETRIEVAL_TRANSITIONS = {
    RetrievalState.PENDING: {RetrievalState.STARTED, RetrievalState.FAILED, RetrievalState.CANCELLED},
    RetrievalState.STARTED: {RetrievalState.COMPLETED, RetrievalState.FAILED},
    RetrievalState.COMPLETED: {RetrievalState.PENDING},
    RetrievalState.FAILED: {RetrievalState.PENDING, RetrievalState.CANCELLED},
    RetrievalState.CANCELLED: {RetrievalState.PENDING, RetrievalState.STARTED},
}
