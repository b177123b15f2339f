"""Configures the service's log: one line per event, without patient names or secrets."""

import logging
import time
import traceback
import warnings
from typing import Any

from sqlalchemy.exc import DBAPIError

from lymph_dicom.utils.text import escape_control_characters

PROJECT_PACKAGES = ("lymph_dicom", "storescp", "db")
# These libraries quote DICOM values, including names, even in warnings.
DICOM_LIBRARIES = ("pydicom", "pynetdicom", "highdicom")


class _Formatter(logging.Formatter):
    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().formatMessage(record))

    def formatException(self, exc_info: Any) -> str:
        """Return the traceback and the exception type. The message is omitted, since it can quote data."""
        return "".join(traceback.format_tb(exc_info[2])) + f"  {exc_info[0].__name__}"


def configure_logging(level_name: str) -> None:
    """Log the project's packages to stderr from `level_name` up. Process-wide, so only for entry points."""
    level = logging.getLevelNamesMapping()[level_name.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, level), force=True)
    for name in PROJECT_PACKAGES:
        logging.getLogger(name).setLevel(level)
    for logger in map(logging.getLogger, DICOM_LIBRARIES):
        logger.disabled, logger.propagate, logger.handlers = True, False, [logging.NullHandler()]
    warnings.simplefilter("ignore")


def format_database_error(error: DBAPIError) -> str:
    """Return the first line of the driver's message. Later lines can quote a row."""
    return str(error.orig).partition("\n")[0]
