"""Issue codes, file imports, corrections and further destinations."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# Revision 0001 stored only a sentence. Each row is (table, state, LIKE pattern, code); the first match wins.
RELEASED_MESSAGES = [
    ("instances", "unreadable", "%", "instance-unreadable"),
    ("instances", "ignored", "%", "instance-ignored"),
    ("instances", "unmatched", "The slide that it was drawn on%", "roi-slide-missing"),
    ("instances", "unmatched", "It fits more than one slide%", "roi-ambiguous"),
    ("instances", "unmatched", "%", "roi-identity-mismatch"),
    ("slides", "waiting", "It waits for a complete level%", "level-incomplete"),
    ("slides", "waiting", "It waits for its finest level%", "level-purged"),
    ("slides", "waiting", "It waits for the CD20%", "companion-missing"),
    ("slides", "waiting", "It is held%", "companion-ambiguous"),
    ("slides", "waiting", "%", "roi-required"),
    ("slides", "skipped", "It is a CD20%", "companion-only"),
    ("slides", "skipped", "%", "route-skipped"),
    ("slides", "refused", "%", "slide-rejected"),
    ("slides", "ready", "More arrived%", "changed-after-verification"),
    ("runs", "failed", "It was given up%", "worker-failed"),
    ("runs", "failed", "%", "run-failed"),
]


def upgrade() -> None:
    _add_issue_codes()
    _create_imported_files()
    _extend_outbox()
    _add_erasure_support()
    op.add_column("runs", sa.Column("verified_mitosis_indices", sa.JSON(), nullable=True))


def _add_issue_codes() -> None:
    for table in ("instances", "slides", "runs"):
        op.add_column(table, sa.Column("issue_code", sa.Text(), nullable=True))
    for table, state, pattern, code in RELEASED_MESSAGES:
        statement = sa.text(
            f"UPDATE {table} SET issue_code = :code "
            "WHERE state = :state AND message LIKE :pattern AND issue_code IS NULL"
        )
        op.execute(statement.bindparams(code=code, state=state, pattern=pattern))
    for table in ("instances", "slides", "runs"):
        op.create_index(f"ix_{table}_issue_code", table, ["issue_code"])


def _extend_outbox() -> None:
    op.add_column("deliveries", sa.Column("failure_code", sa.Text(), nullable=True))
    op.add_column("deliveries", sa.Column("order_number", sa.Text(), nullable=True))
    op.add_column("deliveries", sa.Column("reported_codes", sa.JSON(), nullable=True))
    op.create_index("ix_deliveries_order_number", "deliveries", ["order_number"])
    op.create_table(
        "commitment_reports",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("calling_ae", sa.Text(), nullable=False),
        sa.Column("called_ae", sa.Text(), nullable=False),
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("port", sa.Integer(), nullable=False),
        sa.Column("transaction_uid", sa.Text(), nullable=False),
        sa.Column("uid_pairs", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_commitment_reports"),
    )


def _add_erasure_support() -> None:
    op.add_column("audit_events", sa.Column("salt", sa.Text(), nullable=True))
    op.create_table(
        "pending_removals",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("path", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_pending_removals"),
    )


def _create_imported_files() -> None:
    op.create_table(
        "imported_files",
        sa.Column("path_sha256", sa.Text(), nullable=False),
        sa.Column("signature", sa.Text(), nullable=False),
        sa.Column("content_sha256", sa.Text(), nullable=True),
        sa.Column("sop_instance_uid", sa.Text(), nullable=True),
        sa.Column("issue_code", sa.Text(), nullable=True),
        sa.Column("path", sa.Text(), nullable=True),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("path_sha256", name="pk_imported_files"),
    )
    for column in ("content_sha256", "sop_instance_uid", "issue_code"):
        op.create_index(f"ix_imported_files_{column}", "imported_files", [column])
