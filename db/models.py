"""The schema. Paths are relative to the data directory, and times are UTC."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, MetaData, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from db.states import (
    REVIEW_PAGE_ADDRESS,
    ROI_FILE_ADDRESS,
    DeliveryState,
    InstanceState,
    InstanceType,
    IssueCode,
    RetrievalState,
    RunState,
    SlideState,
    Trigger,
)
from db.types import EnumText, SanitizedText, UtcDateTime, get_utc_now

STORED_ENUMS: tuple[type[StrEnum], ...] = (
    DeliveryState,
    InstanceState,
    InstanceType,
    IssueCode,
    RetrievalState,
    RunState,
    SlideState,
    Trigger,
)


class Base(DeclarativeBase):
    # Named constraints let a later migration alter them on SQLite too.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        str: SanitizedText,
        float: Double,
        datetime: UtcDateTime,
        dict[str, Any]: JSON,
        list[str]: JSON,
        list[int]: JSON,
        **{enum: EnumText(enum) for enum in STORED_ENUMS},
    }


class Case(Base):
    """One patient's study, as the headers of its slides identify it."""

    __tablename__ = "cases"

    id: Mapped[int] = mapped_column(primary_key=True)
    study_uid: Mapped[str] = mapped_column(index=True)
    patient_id: Mapped[str] = mapped_column(default="", index=True)
    patient_name: Mapped[str] = mapped_column(default="")
    species: Mapped[str] = mapped_column(default="")
    accession: Mapped[str] = mapped_column(default="", index=True)
    study_date: Mapped[str] = mapped_column(default="")  # YYYYMMDD
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)

    slides: Mapped[list["Slide"]] = relationship(back_populates="case", order_by="Slide.id")


class Slide(Base):
    """One scan."""

    __tablename__ = "slides"

    id: Mapped[int] = mapped_column(primary_key=True)
    case_id: Mapped[int] = mapped_column(ForeignKey("cases.id"), index=True)
    container_id: Mapped[str] = mapped_column(default="", index=True)  # the slide label; a rescan shares it
    state: Mapped[SlideState] = mapped_column(default=SlideState.ARRIVING, index=True)
    message: Mapped[str] = mapped_column(default="")  # the reason that no run was started
    issue_code: Mapped[IssueCode | None] = mapped_column(index=True)
    # the quiet period has passed since its last image
    quiet_period_elapsed: Mapped[bool] = mapped_column("settled", default=False)
    trigger_digest: Mapped[str] = mapped_column(default="")  # written by release 0.1.0 only
    current_run_id: Mapped[int | None] = mapped_column(ForeignKey("runs.id", use_alter=True), index=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    # when its last instance came
    last_instance_at: Mapped[datetime] = mapped_column("changed_at", default=get_utc_now)
    purged_at: Mapped[datetime | None] = mapped_column(index=True)

    case: Mapped[Case] = relationship(back_populates="slides")
    instances: Mapped[list["Instance"]] = relationship(back_populates="slide", order_by="Instance.id")
    runs: Mapped[list["Run"]] = relationship(
        back_populates="slide", foreign_keys="Run.slide_id", order_by="Run.number"
    )
    current_run: Mapped["Run | None"] = relationship(foreign_keys=current_run_id, post_update=True)

    @property
    def source_instances(self) -> list["Instance"]:
        """The images and ROIs of the slide."""
        return [
            instance
            for instance in self.instances
            if instance.kind != InstanceType.RESULT and instance.state != InstanceState.WITHDRAWN
        ]


class Instance(Base):
    """A stored DICOM file: a received image or ROI, or an output of a run."""

    __tablename__ = "instances"

    id: Mapped[int] = mapped_column(primary_key=True)
    sop_instance_uid: Mapped[str] = mapped_column(unique=True)
    sop_class_uid: Mapped[str]
    transfer_syntax_uid: Mapped[str]
    study_uid: Mapped[str] = mapped_column(index=True)
    series_uid: Mapped[str] = mapped_column(index=True)
    path: Mapped[str]
    size_bytes: Mapped[int] = mapped_column(BigInteger)
    calling_ae: Mapped[str] = mapped_column(default="")
    called_ae: Mapped[str] = mapped_column(default="")
    address: Mapped[str] = mapped_column(default="")
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    state: Mapped[InstanceState] = mapped_column(default=InstanceState.RECEIVED, index=True)
    message: Mapped[str] = mapped_column(default="")
    issue_code: Mapped[IssueCode | None] = mapped_column(index=True)
    kind: Mapped[InstanceType | None]
    scan_keys: Mapped[list[str]] = mapped_column(default=list)  # images that share one are one scan
    frame_of_reference_uid: Mapped[str | None] = mapped_column(index=True)
    slide_id: Mapped[int | None] = mapped_column(ForeignKey("slides.id"), index=True)
    run_id: Mapped[int | None] = mapped_column(ForeignKey("runs.id"), index=True)  # the run that wrote it
    commitment_uid: Mapped[str | None] = mapped_column(index=True)
    archive_queried_at: Mapped[datetime | None] = mapped_column("archive_asked_at")
    archived_at: Mapped[datetime | None]  # when an archive confirmed that it has the instance
    purged_at: Mapped[datetime | None]  # when the file was removed
    fingerprint: Mapped[str | None]  # of the purged file, to recognize a resent copy

    slide: Mapped[Slide | None] = relationship(back_populates="instances")
    run: Mapped["Run | None"] = relationship(back_populates="outputs")

    @property
    def is_from_review_page(self) -> bool:
        return self.address == REVIEW_PAGE_ADDRESS

    @property
    def is_local_roi(self) -> bool:
        """Whether the service wrote this ROI, from regions that were selected for one particular slide."""
        return self.address in (REVIEW_PAGE_ADDRESS, ROI_FILE_ADDRESS)


class Run(Base):
    """One analysis of one slide, with every input that a worker needs. It is never overwritten."""

    __tablename__ = "runs"
    __table_args__ = (UniqueConstraint("slide_id", "number"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(unique=True)  # every UID that the run writes derives from it
    slide_id: Mapped[int] = mapped_column(ForeignKey("slides.id"))
    number: Mapped[int]
    trigger: Mapped[Trigger]
    requested_by: Mapped[str]
    analysis: Mapped[str] = mapped_column(index=True)
    model_path: Mapped[str | None]  # absolute; NULL for the built-in model
    profile: Mapped[str]  # a built-in profile's name, or an absolute path
    options: Mapped[dict[str, Any]] = mapped_column(default=dict)
    image_ids: Mapped[list[int]] = mapped_column(default=list)
    finest_mpp: Mapped[float | None]  # of those images, if they state it
    roi_paths: Mapped[list[str]] = mapped_column(default=list)  # oldest first
    # the slide's ROI objects then, used or not
    known_roi_ids: Mapped[list[int]] = mapped_column(default=list)
    companion_slide_id: Mapped[int | None] = mapped_column(ForeignKey("slides.id"), index=True)
    companion_image_ids: Mapped[list[int]] = mapped_column(default=list)
    requested_outputs: Mapped[list[str]] = mapped_column("outputs_wanted", default=list)
    destinations: Mapped[dict[str, Any]] = mapped_column(default=dict)  # output types by name
    reviewed_run_id: Mapped[int | None] = mapped_column(ForeignKey("runs.id"))  # whose result was verified
    verified_by: Mapped[str | None]
    verified_organization: Mapped[str | None]
    verified_verdict: Mapped[str | None]
    verified_comment: Mapped[str | None]
    verified_mitosis_indices: Mapped[list[int] | None] = mapped_column(JSON(none_as_null=True))
    state: Mapped[RunState] = mapped_column(default=RunState.QUEUED, index=True)
    issue_code: Mapped[IssueCode | None] = mapped_column(index=True)
    message: Mapped[str] = mapped_column(default="")
    attempt_count: Mapped[int] = mapped_column("attempts", default=0)
    # attempts that the run itself brought down
    failure_count: Mapped[int] = mapped_column("faults", default=0)
    lease_token: Mapped[str | None] = mapped_column("claim")  # only its holder may commit
    # queued: not before; running: the lease's end
    due_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    slide: Mapped[Slide] = relationship(back_populates="runs", foreign_keys=slide_id)
    companion_slide: Mapped[Slide | None] = relationship(foreign_keys=companion_slide_id)
    reviewed_run: Mapped["Run | None"] = relationship(remote_side=id)
    result: Mapped["Result | None"] = relationship(back_populates="run")
    regions: Mapped[list["Region"]] = relationship(order_by="Region.number")
    outputs: Mapped[list[Instance]] = relationship(back_populates="run", order_by="Instance.id")
    deliveries: Mapped[list["Delivery"]] = relationship(back_populates="run", order_by="Delivery.id")


class Result(Base):
    __tablename__ = "results"

    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    verdict: Mapped[str] = mapped_column(index=True)  # the pathologist's, on a verified run
    headline: Mapped[str]
    provisional: Mapped[bool]
    classes: Mapped[list[str]]  # the verdicts that the analysis can give
    model_name: Mapped[str] = mapped_column(index=True)
    model_sha256: Mapped[str] = mapped_column(index=True)
    profile: Mapped[str] = mapped_column(index=True)
    software_version: Mapped[str]
    output_directory: Mapped[str] = mapped_column("folder")
    summary: Mapped[dict[str, Any]] = mapped_column(deferred=True)  # as `analyze --json` prints it

    run: Mapped[Run] = relationship(back_populates="result")


class Region(Base):
    """A region that a run analyzed."""

    __tablename__ = "regions"

    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    label: Mapped[str]
    origin: Mapped[str]
    verdict: Mapped[str]
    area_um2: Mapped[float]
    outline_um: Mapped[str] = mapped_column(deferred=True)  # WKT, from the image's top left corner


class Delivery(Base):
    """The outbox entry of one instance for one destination."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "state", "destination", "due_at"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int | None] = mapped_column(ForeignKey("runs.id"), index=True)  # NULL: a source or an ROI
    instance_id: Mapped[int] = mapped_column(ForeignKey("instances.id"), index=True)
    destination: Mapped[str]
    state: Mapped[DeliveryState] = mapped_column(default=DeliveryState.PENDING)
    message: Mapped[str] = mapped_column(default="")
    attempt_count: Mapped[int] = mapped_column("attempts", default=0)
    due_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    delivered_at: Mapped[datetime | None]
    failure_code: Mapped[str | None]  # of the last failed attempt
    order_number: Mapped[str | None] = mapped_column(index=True)  # the HL7 filler order number
    # The codes, without values, in its HL7 message. A withdrawal repeats them, after the result is deleted.
    reported_codes: Mapped[dict[str, Any] | None]
    commitment_uid: Mapped[str | None] = mapped_column(index=True)

    run: Mapped[Run | None] = relationship(back_populates="deliveries")
    instance: Mapped[Instance] = relationship()


class Retrieval(Base):
    """A request to retrieve the slide of an ROI from the PACS."""

    __tablename__ = "fetches"
    __table_args__ = (Index(None, "state", "due_at"),)

    instance_id: Mapped[int] = mapped_column(ForeignKey("instances.id"), primary_key=True)
    state: Mapped[RetrievalState] = mapped_column(default=RetrievalState.PENDING)
    message: Mapped[str] = mapped_column(default="")
    attempt_count: Mapped[int] = mapped_column("attempts", default=0)
    due_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    instance: Mapped[Instance] = relationship()


class ImportedFile(Base):
    """What `import` or the directory watcher last did with a source file, or with its ROI files.

    A file name can identify a patient, so `path` is stored only while the file has an issue.
    """

    __tablename__ = "imported_files"

    path_sha256: Mapped[str] = mapped_column(primary_key=True)
    signature: Mapped[str]  # a hash of the sizes, times and identity with which it was processed
    content_sha256: Mapped[str | None] = mapped_column(index=True)
    sop_instance_uid: Mapped[str | None] = mapped_column(index=True)  # for a slide, of its finest level
    issue_code: Mapped[IssueCode | None] = mapped_column(index=True)
    path: Mapped[str | None]  # absolute
    message: Mapped[str] = mapped_column(default="")
    updated_at: Mapped[datetime] = mapped_column(default=get_utc_now, onupdate=get_utc_now)


class CommitmentReport(Base):
    """A storage commitment report that is yet to be sent to its requester."""

    __tablename__ = "commitment_reports"

    id: Mapped[int] = mapped_column(primary_key=True)
    calling_ae: Mapped[str]
    called_ae: Mapped[str]
    address: Mapped[str]
    port: Mapped[int]
    transaction_uid: Mapped[str]
    uid_pairs: Mapped[list[list[str]]] = mapped_column(JSON)  # each is [SOP class, SOP instance]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class PendingRemoval(Base):
    """A file or directory that a committed correction or deletion has yet to remove."""

    __tablename__ = "pending_removals"

    id: Mapped[int] = mapped_column(primary_key=True)
    path: Mapped[str | None]  # NULL: the database is to be compacted


class User(Base):
    """A named user of the review page."""

    __tablename__ = "users"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    organization: Mapped[str] = mapped_column(default="")
    token_sha256: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    revoked_at: Mapped[datetime | None]


class AuditEvent(Base):
    """An append-only audit log entry. It has no foreign keys, so it outlasts the rows that it refers to."""

    __tablename__ = "audit_events"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)  # 1, 2, 3, with no gap
    at: Mapped[datetime] = mapped_column(index=True)
    actor: Mapped[str] = mapped_column(index=True)
    action: Mapped[str] = mapped_column(index=True)
    patient_id: Mapped[str | None] = mapped_column(index=True)
    accession: Mapped[str | None] = mapped_column(index=True)
    slide_id: Mapped[int | None] = mapped_column(index=True)
    run_id: Mapped[int | None] = mapped_column(index=True)
    verdict: Mapped[str | None] = mapped_column(index=True)
    model: Mapped[str | None] = mapped_column(index=True)
    details: Mapped[dict[str, Any]]
    salt: Mapped[str | None]  # random; NULL in redacted events and those of release 0.1.0
    previous_hash: Mapped[str]
    hash: Mapped[str]
