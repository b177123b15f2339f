"""Exceptions. Each message names the cause and the remedy, and is shown to the user unchanged."""

from importlib.util import find_spec


class LymphDicomError(Exception):
    """Base class of every expected error. Unless it is a TransientError, a retry will not help.

    Attributes
    ----------
    parameter : str or None
        The name of the argument to correct, if there is one. The command line shows its option.
    """

    parameter: str | None = None

    def __init__(self, *args: object, parameter: str | None = None) -> None:
        super().__init__(*args)
        if parameter:
            self.parameter = parameter


class TransientError(LymphDicomError):
    """The operation failed for a temporary reason, and a retry with the same input may succeed."""


class NotFoundError(LymphDicomError):
    """The named slide, run, user or other record does not exist."""


class SlideError(LymphDicomError):
    """The slide cannot be read, or its pixel spacing is missing or implausible."""


class RegionError(LymphDicomError):
    """The ROI cannot be read, or cannot be mapped onto the slide."""


class ModelError(LymphDicomError):
    """The model or profile is missing, corrupt or of the wrong type."""


class ManifestError(LymphDicomError):
    """A manifest of training or test cases is invalid."""


class SettingsError(LymphDicomError):
    """A setting or parameter is unknown, malformed or unsafe."""


def require_extra(extra: str, module: str) -> None:
    """Raise an error with the install command for `extra` unless `module` is importable."""
    if find_spec(module) is None:
        raise LymphDicomError(
            f"This needs the '{extra}' extra: run pip install '.[{extra}]' in the lymph-dicom checkout."
        )
