"""Commands that train, evaluate and apply segmenters."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lymph_dicom.cli.commands import window_classifiers
from lymph_dicom.cli.commands.analyze import ModelOption
from lymph_dicom.cli.commands.classifiers import Out, Pretrained, Seed, add_commands
from lymph_dicom.cli.output import JsonFlag, print_json, print_table, show_progress
from lymph_dicom.errors import require_extra
from lymph_dicom.training.segmentation.options import FINE_TUNING_OPTIONS, SegmenterTrainingOptions

commands = typer.Typer()
train = typer.Typer(help="Train a model on this laboratory's cases.", no_args_is_help=True)
evaluate = typer.Typer(help="Score a model on labeled cases.", no_args_is_help=True)
commands.add_typer(train, name="train")
commands.add_typer(evaluate, name="evaluate")

Manifest = Annotated[Path, typer.Argument(help="A CSV with the columns image, labels, mpp and case.")]
DEFAULTS = SegmenterTrainingOptions()
SCORE_LABELS = {
    "dice": "Dice",
    "f1": "F1 at IoU 0.5",
    "pq": "Panoptic quality",
    "matched_diameter_error_percent": "Diameter error, matched nuclei (%)",
    "matched_diameter_bias_percent": "Diameter bias, matched nuclei (%)",
    "all_diameter_error_percent": "Diameter error, all nuclei (%)",
    "all_diameter_bias_percent": "Diameter bias, all nuclei (%)",
}


class Architecture(StrEnum):
    COMPACT = "compact"
    UNET = "unet"
    UNET_PLUS_PLUS = "unet++"


class Labeling(StrEnum):
    OFFSETS = "offsets"
    COMPONENTS = "components"


@commands.command("segment")
def segment_images(
    images: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="PNG, JPEG or TIFF.")],
    mpp: Annotated[float, Option("--mpp", help="µm per pixel of the images.")],
    output_directory: Annotated[
        Path, Option("--out", file_okay=False, help="A directory for the 16-bit label images.")
    ],
    model: ModelOption = None,
) -> None:
    """Write a label image of the nuclei in each image."""
    from lymph_dicom.segmentation.base import load_segmenter
    from lymph_dicom.segmentation.label_images import get_label_paths, save_labels, segment_image
    from lymph_dicom.slides.image_reader import read_image

    label_paths, segmenter = get_label_paths(images, output_directory), load_segmenter(model)
    with show_progress("Segmenting") as progress:
        for completed_count, (image, label_path) in enumerate(zip(images, label_paths, strict=True), start=1):
            save_labels(segment_image(read_image(image), mpp, segmenter), label_path)
            progress(completed_count, len(images))
    print(f"Wrote {len(images)} label image{'s' * (len(images) > 1)} in {output_directory}")


@train.command("nuclei")
def train_nuclei(
    manifest: Manifest,
    output_directory: Out,
    fine_tune: Annotated[bool, Option("--fine-tune", help="Start from the default segmenter.")] = False,
    start_from: Annotated[Path | None, Option("--start-from", help="Fine-tune this model instead.")] = None,
    architecture: Annotated[
        Architecture, Option("--architecture", help="compact is the default segmenter's, and has no encoder.")
    ] = Architecture.UNET,
    encoder: Annotated[
        str, Option("--encoder", help="As segmentation-models-pytorch names it.")
    ] = DEFAULTS.encoder,
    pretrained: Pretrained = True,
    labeling: Annotated[
        Labeling, Option("--labelling", help="components is the paper's.")
    ] = Labeling.OFFSETS,
    teachers: Annotated[
        list[Path] | None,
        Option("--teacher", help="Learn this model's output instead of the labels. Repeatable."),
    ] = None,
    unlabeled: Annotated[
        Path | None, Option("--unlabeled", help="A CSV with image and mpp, in the stain to be analyzed.")
    ] = None,
    step_count: Annotated[
        int | None,
        Option("--steps", min=1, help=f"{DEFAULTS.steps}, or {FINE_TUNING_OPTIONS.steps} to fine-tune."),
    ] = None,
    batch_size: Annotated[
        int, Option("--batch-size", min=2, help="Crops per step. Use 32 or more on a GPU.")
    ] = DEFAULTS.batch_size,
    crop_px: Annotated[
        int, Option("--crop-px", min=64, max=1024, help="A crop's side, a multiple of 32.")
    ] = DEFAULTS.crop_px,
    learning_rate: Annotated[
        float | None,
        Option(
            "--learning-rate",
            min=1e-7,
            max=1,
            help=f"{DEFAULTS.learning_rate}, or {FINE_TUNING_OPTIONS.learning_rate} to fine-tune.",
        ),
    ] = None,
    seed: Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Train a nucleus segmenter. The same command resumes an interrupted run."""
    require_extra("train", "segmentation_models_pytorch")
    from lymph_dicom.segmentation.base import DEFAULT_SEGMENTER_DIRECTORY, SIZE_STEP_PX
    from lymph_dicom.training.segmentation.train import train_segmenter

    start_from = start_from or (DEFAULT_SEGMENTER_DIRECTORY if fine_tune else None)
    if start_from and (architecture, encoder) != (DEFAULTS.architecture, DEFAULTS.encoder):
        raise typer.BadParameter("A fine-tuned model keeps its own --architecture and --encoder.")
    if crop_px % SIZE_STEP_PX:
        raise typer.BadParameter(f"--crop-px must be a multiple of {SIZE_STEP_PX}, got {crop_px}.")
    defaults = FINE_TUNING_OPTIONS if start_from else DEFAULTS
    options = SegmenterTrainingOptions(
        architecture=architecture.value,
        encoder="" if architecture == Architecture.COMPACT else encoder,
        pretrained=pretrained,
        start_from=start_from,
        labeling=labeling.value,
        steps=step_count or defaults.steps,
        learning_rate=learning_rate or defaults.learning_rate,
        seed=seed,
        batch_size=batch_size,
        crop_px=crop_px,
        teachers=tuple(teachers or ()),
        unlabeled=unlabeled,
    )
    with show_progress("Training") as progress:
        scores = train_segmenter(manifest, output_directory, options, progress)
    _print_scores(scores, f"Wrote {output_directory}. On the held-out cases:", as_json)


@evaluate.command("nuclei")
def evaluate_nuclei(manifest: Manifest, model: ModelOption = None, as_json: JsonFlag = False) -> None:
    """Score a segmenter against ground-truth outlines."""
    from lymph_dicom.segmentation.base import load_segmenter
    from lymph_dicom.training.segmentation.dataset import COLUMNS, read_labeled_image
    from lymph_dicom.training.segmentation.metrics import average_scores, score_images
    from lymph_dicom.utils.manifest import read_manifest

    rows = read_manifest(manifest, COLUMNS)
    labeled_images, segmenter = [read_labeled_image(row) for row in rows], load_segmenter(model)
    with show_progress("Scoring") as progress:
        scores = score_images(labeled_images, segmenter, progress)
    images = [{"image": row["image"], **asdict(score)} for row, score in zip(rows, scores, strict=True)]
    heading = f"{segmenter.name}, as means over {len(rows)} images:"
    _print_scores(
        {**average_scores(scores), "model_sha256": segmenter.sha256, "images": images}, heading, as_json
    )


def _print_scores(scores: dict[str, Any], heading: str, as_json: bool) -> None:
    if as_json:
        print_json(scores)
        return
    print(heading)
    print_table(
        ["Measure", ""],
        [(label, f"{scores[key]:.3f}") for key, label in SCORE_LABELS.items() if scores[key] is not None],
    )


add_commands(train, evaluate)
window_classifiers.add_commands(train, evaluate)
