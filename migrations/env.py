"""Alembic runs this on the connection that `migrations.schema` provides."""

from typing import Literal

from alembic import context
from sqlalchemy import TypeDecorator

from db.models import Base


def _render_plain_type(item_type: str, item: object, _: object) -> str | Literal[False]:
    """Render a custom column type as its base type, so that a revision outlives changes to the models."""
    return f"sa.{item.impl_instance!r}" if item_type == "type" and isinstance(item, TypeDecorator) else False


context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
    render_item=_render_plain_type,
)
with context.begin_transaction():
    context.run_migrations()
