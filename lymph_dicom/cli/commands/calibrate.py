"""The command that fits a laboratory's own profile."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lymph_dicom.cli.commands.analyze import DefaultSpeciesOption, ModelOption
from lymph_dicom.cli.output import JsonFlag, print_json, print_table, show_progress
from lymph_dicom.errors import ModelError
from lymph_dicom.utils.text import escape_control_characters

if TYPE_CHECKING:
    from lymph_dicom.training.calibration.fitting import Calibration

MANIFEST_HELP = "A CSV with the columns image, label and case, and optionally mpp, roi and species."

commands = typer.Typer()


@commands.command("calibrate")
def calibrate_profile(
    manifest: Annotated[Path, typer.Argument(help=MANIFEST_HELP)],
    output_path: Annotated[
        Path, typer.Option("--out", dir_okay=False, help="The profile to write: a new file.")
    ],
    model: ModelOption = None,
    profile: Annotated[
        str,
        typer.Option("--profile", help="The profile whose vote rule, segmenter and other species are kept."),
    ] = "default",
    default_species: DefaultSpeciesOption = "dog",
    as_json: JsonFlag = False,
) -> None:
    """Fit the size classes to this laboratory's cases.

    Rows labeled normal give the reference diameter. Rows labeled small, intermediate and large give the
    cut-offs.
    """
    from lymph_dicom.analyses.base import AnalysisConfig
    from lymph_dicom.analyses.nuclear_size.profile import Profile, load_profile
    from lymph_dicom.analyses.registry import load_analysis
    from lymph_dicom.training.calibration.fitting import calibrate_species
    from lymph_dicom.training.calibration.samples import measure_samples

    if output_path.exists():
        raise ModelError(f"{output_path} exists, and earlier runs may depend on it. Give --out a new name.")
    config, initial = AnalysisConfig(model=model, profile=profile), load_profile(profile)
    model_sha256 = load_analysis(config).method.model_sha256
    with show_progress("Measuring") as progress:
        samples = measure_samples(manifest, config, default_species, progress)
    calibrations = {
        species: calibrate_species(
            [sample for sample in samples if sample.species == species],
            species,
            initial.species.get(species),
            initial.vote,
        )
        for species in sorted({sample.species for sample in samples})
    }
    thresholds = initial.species | {species: result.thresholds for species, result in calibrations.items()}
    Profile(
        name=output_path.stem[:48], model_sha256=model_sha256, format=2, vote=initial.vote, species=thresholds
    ).write_file(output_path)

    if as_json:
        summaries = {species: _build_summary(result) for species, result in calibrations.items()}
        print_json({"profile": output_path, "vote": initial.vote, "species": summaries})
        return
    for species, result in calibrations.items():
        _print_calibration(escape_control_characters(species), result)
    print(f"Wrote {output_path}. Use it with --profile, and validate it with `evaluate nuclear-size`.")


def _build_summary(calibration: "Calibration") -> dict[str, Any]:
    record = calibration.thresholds.calibration
    return {
        "scale": calibration.thresholds.model_dump(mode="json", exclude={"calibration": {"source_digests"}}),
        "normal_nuclei": calibration.normal_nucleus_count,
        "cases": record.case_count if record else 0,
        "fitted_f1": calibration.fitted_f1,
        "accuracy": calibration.accuracy,
        "confusion": calibration.confusion,
        "p_value": calibration.p_value,
    }


def _print_calibration(species: str, calibration: "Calibration") -> None:
    thresholds, normal_count = calibration.thresholds, calibration.normal_nucleus_count
    source = f"from {normal_count} normal nuclei" if normal_count else "unchanged"
    print(f"{species}: reference {thresholds.reference_um:.2f} µm, {source}")
    print(f"Cut-offs: {', '.join(f'{cut_off:.2f}' for cut_off in thresholds.cut_offs_um)} µm")
    if not (record := thresholds.calibration):
        print("No labeled cases were given, so verdicts stay provisional.")
        return
    print(
        f"Accuracy, cross-validated over {record.case_count} cases: {record.accuracy:.0%} "
        f"(lower bound {record.accuracy_lower_bound:.0%}; permutation test p = {calibration.p_value:.2g})"
    )
    print_confusion(calibration.confusion)


def print_confusion(confusion: dict[str, dict[str, int]]) -> None:
    """Print `confusion`, which has counts by label and then by verdict."""
    headings = ["Label", *(f"Called {verdict}" for verdict in next(iter(confusion.values())))]
    print_table(headings, [(label, *counts.values()) for label, counts in confusion.items()])
