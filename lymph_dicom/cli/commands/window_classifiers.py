"""The `train` and `evaluate` commands of the tissue check and the mitosis classifier."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lymph_dicom.cli.commands.classifiers import Out, Seed
from lymph_dicom.cli.output import JsonFlag, print_json, print_table, show_progress
from lymph_dicom.errors import require_extra

TissueManifest = Annotated[
    Path, typer.Argument(help="A CSV with the columns image, label (lymphoid or other), mpp and case.")
]
MitosisManifest = Annotated[Path, typer.Argument(help="A CSV with the columns image, mpp and case.")]
Points = Annotated[
    Path, typer.Option("--points", help="A CSV with image, x and y of every mitosis in those images.")
]
Model = Annotated[Path | None, typer.Option("--model", help="A model directory, instead of the bundled one.")]
StepCount = Annotated[int, typer.Option("--steps", min=1, help="Training steps.")]
BatchSize = Annotated[int, typer.Option("--batch-size", min=8, help="Windows per training step.")]


def add_commands(train: typer.Typer, evaluate: typer.Typer) -> None:
    train.command("tissue")(_train_tissue)
    train.command("mitoses")(_train_mitoses)
    evaluate.command("tissue")(_evaluate_tissue)
    evaluate.command("mitoses")(_evaluate_mitoses)


def _train_tissue(
    manifest: TissueManifest,
    output_directory: Out,
    step_count: StepCount = 6000,
    batch_size: BatchSize = 64,
    seed: Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Train the classifier that tells lymphoid tissue from other tissue."""
    require_extra("train", "segmentation_models_pytorch")
    from lymph_dicom.training.windows.tissue import train_tissue_classifier

    with show_progress("Training") as progress:
        scores = train_tissue_classifier(manifest, output_directory, step_count, batch_size, seed, progress)
    _print_scores(scores, as_json)


def _train_mitoses(
    manifest: MitosisManifest,
    points_path: Points,
    output_directory: Out,
    step_count: StepCount = 6000,
    batch_size: BatchSize = 96,
    seed: Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Train the classifier that finds candidate mitotic figures among nuclei."""
    require_extra("train", "segmentation_models_pytorch")
    from lymph_dicom.training.windows.mitoses import train_mitosis_classifier

    with show_progress("Training") as progress:
        scores = train_mitosis_classifier(
            manifest, points_path, output_directory, step_count, batch_size, seed, progress
        )
    _print_scores(scores, as_json)


def _evaluate_tissue(manifest: TissueManifest, model: Model = None, as_json: JsonFlag = False) -> None:
    """Count the lymphoid cases that the tissue check declines, and the other cases that it accepts."""
    from lymph_dicom.tissue.lymphoid import LymphoidClassifier
    from lymph_dicom.training.windows.dataset import TISSUE_COLUMNS, measure_tissue_cases
    from lymph_dicom.training.windows.metrics import score_tissue
    from lymph_dicom.utils.manifest import read_manifest

    classifier = LymphoidClassifier.from_directory(model)
    cases = measure_tissue_cases(read_manifest(manifest, TISSUE_COLUMNS), classifier)
    _print_scores(score_tissue(cases, classifier), as_json)


def _evaluate_mitoses(
    manifest: MitosisManifest, points_path: Points, model: Model = None, as_json: JsonFlag = False
) -> None:
    """Measure the mitosis classifier's recall and its false detections per mm²."""
    from lymph_dicom.segmentation.mitoses import MitosisClassifier
    from lymph_dicom.training.windows.dataset import MITOSIS_COLUMNS, read_mitosis_images
    from lymph_dicom.training.windows.metrics import score_mitoses
    from lymph_dicom.utils.manifest import read_manifest

    classifier = MitosisClassifier.from_directory(model)
    with show_progress("Segmenting") as progress:
        images = read_mitosis_images(read_manifest(manifest, MITOSIS_COLUMNS), points_path, progress)
    _print_scores(score_mitoses(images, classifier), as_json)


def _print_scores(scores: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(scores)
    else:
        print_table(["Measure", "Value"], [(key, f"{value:.4g}") for key, value in scores.items()])
