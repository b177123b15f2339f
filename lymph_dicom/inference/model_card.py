"""Model directories: weight files, and a card that describes them and lists their checksums."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from lymph_dicom.errors import ModelError
from lymph_dicom.utils.files import compute_file_sha256

CARD_FORMAT = 1
CARD_FILE_NAME = "card.json"
README_FILE_NAME = "README.md"  # has no checksum, so editing it does not change the model's identity
CHECKPOINT_FILE_NAME = "checkpoint.safetensors"
BUNDLED_MODELS_DIRECTORY = Path(__file__).parents[1] / "models"


@dataclass(frozen=True)
class ModelDirectory:
    """A model whose files match the checksums in its card."""

    path: Path
    kind: str  # the `train` subcommand that writes such a model
    name: str
    sha256: str  # of the card, and therefore of every file and setting
    details: Mapping[str, Any]
    files: frozenset[str]

    def get_file(self, name: str) -> Path:
        """Return the path of the file `name`, provided that its checksum was verified."""
        if name not in self.files:
            raise ModelError(f"The model {self.path} has no {name}. Train it again.")
        return self.path / name


def write_model_card(path: Path, kind: str, name: str, details: Mapping[str, Any]) -> ModelDirectory:
    """Write the card of a fully trained model. A directory without a card cannot be loaded."""
    excluded_paths = (path / CARD_FILE_NAME, path / CHECKPOINT_FILE_NAME)
    checksums = {
        file.relative_to(path).as_posix(): compute_file_sha256(file)
        for file in sorted(path.rglob("*"))
        if file.is_file() and file not in excluded_paths and file.name != README_FILE_NAME
    }
    card = {"format": CARD_FORMAT, "kind": kind, "name": name, "details": details, "files": checksums}
    (path / CARD_FILE_NAME).write_text(json.dumps(card, indent=2) + "\n", "utf-8")
    return open_model(path, kind)


def open_model(path: Path, kind: str = "") -> ModelDirectory:
    """Read the card in `path` and verify the checksums. An empty `kind` accepts any type of model."""
    command, card_path = f"train {kind}".strip(), path / CARD_FILE_NAME
    if not card_path.is_file():
        raise ModelError(
            f"{path} is not a model: it has no {CARD_FILE_NAME}. Give a directory that `{command}` finished."
        )
    try:
        card = json.loads(card_path.read_bytes())
        if card["format"] != CARD_FORMAT:
            raise ModelError(f"The model {path} has format {card['format']}. Upgrade lymph-dicom to use it.")
        if kind not in ("", card["kind"]):
            raise ModelError(f"{path} is a {card['kind']} model. Give one that `{command}` wrote.")
        for name, checksum in card["files"].items():
            if not (path / name).is_file() or compute_file_sha256(path / name) != checksum:
                raise ModelError(f"{path / name} is missing or has changed. Copy the whole model again.")
        digest = _compute_card_digest(card)
        return ModelDirectory(
            path, card["kind"], card["name"], digest, card["details"], frozenset(card["files"])
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{card_path} is damaged. Copy the whole model again.") from error


def find_bundled_model(digest: str) -> Path | None:
    """Return the directory of the bundled model whose `sha256` is `digest`."""
    for card_path in BUNDLED_MODELS_DIRECTORY.glob(f"*/{CARD_FILE_NAME}"):
        if _compute_card_digest(json.loads(card_path.read_bytes())) == digest:
            return card_path.parent
    return None


def validate_training_directory(path: Path) -> None:
    """Raise ModelError unless `path` is empty or has a checkpoint. Runs may depend on a finished model."""
    if (path / CARD_FILE_NAME).exists():
        raise ModelError(
            f"{path} contains a finished model. Choose another directory.", parameter="output_directory"
        )
    if path.exists() and any(path.iterdir()) and not (path / CHECKPOINT_FILE_NAME).exists():
        raise ModelError(f"{path} is not empty. Choose another directory.", parameter="output_directory")


def _compute_card_digest(card: Mapping[str, Any]) -> str:
    return sha256(json.dumps(card, sort_keys=True).encode()).hexdigest()
