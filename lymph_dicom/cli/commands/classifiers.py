"""The `train` and `evaluate` commands of the analyses that a laboratory fits to its own cases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lymph_dicom.cli.classifier_scores import print_scores
from lymph_dicom.cli.commands.analyze import DefaultSpeciesOption
from lymph_dicom.cli.commands.validate import evaluate_nuclear_size
from lymph_dicom.cli.output import JsonFlag, print_json, show_progress
from lymph_dicom.training.classification.options import ClassifierTrainingOptions

Manifest = Annotated[Path, typer.Argument(help="A CSV with the columns image, label, mpp and case.")]
Out = Annotated[Path, Option("--out", file_okay=False, help="A new directory for the model and its scores.")]
Species = Annotated[
    str | None, Option("--species", help="The cases' species; the model applies to no other.")
]
FoldCount = Annotated[int, Option("--folds", min=2, max=100, help="Folds of the cross-validation by case.")]
Seed = Annotated[int, Option("--seed", min=0, max=2**31, help="The random seed.")]
Baseline = Annotated[Path | None, Option("--against", help="A model to compare with by DeLong's test.")]
Encoders = Annotated[
    list[str] | None,
    Option("--encoder", help="alexnet or a timm name, such as resnet18.a1_in1k, instead of the paper's."),
]
Pretrained = Annotated[
    bool,
    Option("--pretrained/--no-pretrained", help="Start from ImageNet weights, fetched from the model hub."),
]
Frozen = Annotated[
    bool, Option("--frozen", help="Fit a logistic regression on a fixed pretrained encoder: fast on a CPU.")
]
EpochCount = Annotated[int, Option("--epochs", min=1, help="The maximum; training can stop early.")]
BatchSize = Annotated[int, Option("--batch-size", min=2, help="Patches per training step.")]
LearningRate = Annotated[
    float | None, Option("--learning-rate", min=1e-7, max=1, help="0.001; 0.0001 for an untrained AlexNet.")
]
PatchUm = Annotated[
    float | None, Option("--patch-um", min=8, max=1024, help="A patch's side, instead of the paper's.")
]
InputPx = Annotated[int | None, Option("--input-px", min=32, max=2048, help="The network's input size.")]


def add_commands(train: typer.Typer, evaluate: typer.Typer) -> None:
    evaluate.command("nuclear-size")(evaluate_nuclear_size)
    for name, command, description in (
        ("morphometry", _train_morphometry, "boosted trees on 28 features of the nuclei"),
        ("round-cell", _train_patch_classifier, "a classifier of patches that are dense with nuclei"),
        ("mast-cell-grade", _train_patch_classifier, "an ensemble of patch classifiers, one per --encoder"),
        ("skin-tumour", _train_skin_tumour, "a tissue map and a classifier of its tumour"),
        ("follicular-grade", _train_follicular_grade, "nearest neighbors on the colors of small blocks"),
    ):
        train.command(name, help=f"Train {description}.")(command)
        evaluate.command(name, help=f"Score {description}, on held-out cases.")(_run_evaluation)


def _train_morphometry(
    context: typer.Context,
    manifest: Manifest,
    output_directory: Out,
    segmenter: Annotated[
        Path | None,
        Option(
            "--segmenter", exists=True, file_okay=False, help="A nuclei model, instead of the bundled one."
        ),
    ] = None,
    search_count: Annotated[
        int, Option("--searches", min=1, help="Trials of the hyperparameter search.")
    ] = 20,
    species: Species = None,
    default_species: DefaultSpeciesOption = "dog",
    fold_count: FoldCount = 3,
    seed: Seed = 0,
    baseline_model: Baseline = None,
    as_json: JsonFlag = False,
) -> None:
    options = ClassifierTrainingOptions(
        species,
        default_species,
        fold_count,
        seed,
        baseline_model,
        segmenter=segmenter,
        search_count=search_count,
    )
    _run_training(context, manifest, output_directory, options, as_json)


def _train_patch_classifier(
    context: typer.Context,
    manifest: Manifest,
    output_directory: Out,
    encoders: Encoders = None,
    pretrained: Pretrained = True,
    frozen: Frozen = False,
    epoch_count: EpochCount = 30,
    batch_size: BatchSize = 32,
    learning_rate: LearningRate = None,
    patch_um: PatchUm = None,
    input_px: InputPx = None,
    alexnet_weights: Annotated[
        Path | None,
        Option(
            "--alexnet-weights",
            exists=True,
            help="torchvision's AlexNet state dict as safetensors; else random weights.",
        ),
    ] = None,
    min_nuclear_cover: Annotated[
        float, Option("--least-cover", min=0, max=1, help="The fraction of a patch that nuclei must cover.")
    ] = 0.2,
    reference_image: Annotated[
        Path | None, Option("--reference", help="The image to whose stain all patches are normalized.")
    ] = None,
    species: Species = None,
    default_species: DefaultSpeciesOption = "dog",
    fold_count: FoldCount = 3,
    seed: Seed = 0,
    baseline_model: Baseline = None,
    as_json: JsonFlag = False,
) -> None:
    options = ClassifierTrainingOptions(
        species,
        default_species,
        fold_count,
        seed,
        baseline_model,
        encoders=encoders,
        pretrained=pretrained,
        frozen=frozen,
        epoch_count=epoch_count,
        batch_size=batch_size,
        learning_rate=learning_rate,
        patch_um=patch_um,
        input_px=input_px,
        alexnet_weights=alexnet_weights,
        min_nuclear_cover=min_nuclear_cover,
        reference_image=reference_image,
    )
    _run_training(context, manifest, output_directory, options, as_json)


def _train_skin_tumour(
    context: typer.Context,
    manifest: Annotated[
        Path, typer.Argument(help="A CSV with the columns image, annotations, label and case.")
    ],
    output_directory: Out,
    encoders: Encoders = None,
    pretrained: Pretrained = True,
    frozen: Frozen = False,
    epoch_count: EpochCount = 100,
    batch_size: BatchSize = 4,
    learning_rate: LearningRate = None,
    patch_um: PatchUm = None,
    input_px: InputPx = None,
    map_encoder: Annotated[
        str, Option("--map-encoder", help="The Unet's encoder: a timm name.")
    ] = "resnet18.a1_in1k",
    map_mpp: Annotated[
        float, Option("--map-mpp", min=1, max=16, help="µm per pixel of the tissue map.")
    ] = 4.0,
    map_tile_px: Annotated[
        int, Option("--map-tile-px", min=64, max=2048, help="The Unet's input size: a multiple of 32.")
    ] = 512,
    map_learning_rate: Annotated[
        float, Option("--map-learning-rate", min=1e-7, max=1, help="The Unet's learning rate.")
    ] = 1e-4,
    species: Species = None,
    default_species: DefaultSpeciesOption = "dog",
    fold_count: FoldCount = 3,
    seed: Seed = 0,
    baseline_model: Baseline = None,
    as_json: JsonFlag = False,
) -> None:
    if map_tile_px % 32:
        raise typer.BadParameter(f"--map-tile-px must be a multiple of 32, got {map_tile_px}.")
    if encoders and len(encoders) > 1:
        raise typer.BadParameter("skin-tumour has one classifier, so give --encoder once.")
    options = ClassifierTrainingOptions(
        species,
        default_species,
        fold_count,
        seed,
        baseline_model,
        encoders=encoders,
        pretrained=pretrained,
        frozen=frozen,
        epoch_count=epoch_count,
        batch_size=batch_size,
        learning_rate=learning_rate,
        patch_um=patch_um,
        input_px=input_px,
        map_encoder=map_encoder,
        map_mpp=map_mpp,
        map_tile_px=map_tile_px,
        map_learning_rate=map_learning_rate,
    )
    _run_training(context, manifest, output_directory, options, as_json)


def _train_follicular_grade(
    context: typer.Context,
    manifest: Manifest,
    output_directory: Out,
    counted_class: Annotated[
        str | None, Option("--counted", help="The class of block to count; else centroblast, or the rarest.")
    ] = None,
    neighbor_count: Annotated[
        int, Option("--neighbours", min=1, help="Neighbors that vote on a block.")
    ] = 49,
    max_block_count: Annotated[
        int,
        Option("--most-blocks", min=0, max=692, help="The most counted blocks, of 693, in a low-risk field."),
    ] = 115,
    species: Species = None,
    default_species: DefaultSpeciesOption = "dog",
    fold_count: FoldCount = 3,
    seed: Seed = 0,
    baseline_model: Baseline = None,
    as_json: JsonFlag = False,
) -> None:
    options = ClassifierTrainingOptions(
        species,
        default_species,
        fold_count,
        seed,
        baseline_model,
        counted_class=counted_class,
        neighbor_count=neighbor_count,
        max_block_count=max_block_count,
    )
    _run_training(context, manifest, output_directory, options, as_json)


def _run_training(
    context: typer.Context,
    manifest: Path,
    output_directory: Path,
    options: ClassifierTrainingOptions,
    as_json: bool,
) -> None:
    from lymph_dicom.training.classification.cross_validation import train_classifier

    with _show_stage_progress() as progress:
        report = train_classifier(str(context.info_name), manifest, output_directory, options, progress)
    (print_json if as_json else print_scores)(report)


def _run_evaluation(
    context: typer.Context,
    manifest: Manifest,
    model_directory: Annotated[
        Path | None, Option("--model", help="Without one, the paper's settings are cross-validated.")
    ] = None,
    baseline_model: Baseline = None,
    output_directory: Annotated[
        Path | None, Option("--out", file_okay=False, help="A directory for the scores and plots.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    from lymph_dicom.training.classification.cross_validation import evaluate_classifier

    name, options = str(context.info_name), ClassifierTrainingOptions(baseline_model=baseline_model)
    with _show_stage_progress() as progress:
        report = evaluate_classifier(name, manifest, model_directory, output_directory, options, progress)
    (print_json if as_json else print_scores)(report)


@contextmanager
def _show_stage_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that shows a progress bar for the named stage, replacing the previous stage's."""
    bars: dict[str, Callable[[int, int], None]] = {}
    with ExitStack() as stack:

        def update_progress(stage: str, completed_count: int, total_count: int) -> None:
            if stage not in bars:
                stack.close()
                bars.clear()
                bars[stage] = stack.enter_context(show_progress(stage))
            bars[stage](completed_count, total_count)

        yield update_progress
