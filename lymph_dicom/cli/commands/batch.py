"""The `batch` command, which needs no service and no database."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import lymph_dicom
from lymph_dicom.cli.commands import analyze
from lymph_dicom.cli.listing import format_count, print_records
from lymph_dicom.cli.output import JsonFlag, print_json, show_progress

commands = typer.Typer()


@commands.command("batch")
def analyze_slides(
    source: Annotated[
        Path, typer.Argument(help="A directory of slides, or a CSV manifest with the column `image`.")
    ],
    output_directory: Annotated[
        Path,
        typer.Option("--out", metavar="DIR", file_okay=False, help="Receives results.csv and regions.csv."),
    ],
    roi_labels: analyze.RoiLabelOption = None,
    mpp: analyze.MppOption = None,
    species: analyze.SpeciesOption = None,
    default_species: analyze.DefaultSpeciesOption = "dog",
    analysis: analyze.AnalysisOption = "nuclear-size",
    model: analyze.ModelOption = None,
    profile: analyze.ProfileOption = "default",
    tumour_model: analyze.TumourModelOption = None,
    lymphoid: analyze.LymphoidFlag = False,
    tissue_model: analyze.TissueModelOption = None,
    mitosis_model: analyze.MitosisModelOption = None,
    outputs: Annotated[
        str, typer.Option("--outputs", help="The files of each slide besides result.json, as in `analyze`.")
    ] = "csv",
    workers: Annotated[
        int | None,
        typer.Option(
            "--workers", metavar="N", min=1, help="Concurrent slides [default: one per core, up to 8]."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Analyze many slides into one table. A second run repeats only what is missing or changed."""
    with show_progress("Analyzing") as progress:
        batch = lymph_dicom.analyze_batch(
            source,
            output_directory,
            analysis=analysis,
            model=model,
            profile=profile,
            mpp=mpp,
            species=species,
            default_species=default_species,
            roi_labels=roi_labels or (),
            parameters={"lymphoid": lymphoid, "tissue_model": tissue_model, "mitosis_model": mitosis_model},
            tumour_model=tumour_model,
            outputs=analyze.parse_output_names(outputs),
            workers=workers,
            progress=progress,
        )
    failures = [record for record in batch.slides if record["error"]]
    if as_json:
        print_json({"slides": batch.slides, "regions": batch.regions, "reused": batch.reused_count})
    else:
        print_records({"Failed": "image", "Error": "error"}, failures)
        verdict_counts = Counter(record["verdict"] or "failed" for record in batch.slides)
        totals = ", ".join(
            f"{slide_count:,} {verdict}" for verdict, slide_count in verdict_counts.most_common()
        )
        reused_suffix = f" Reused {format_count(batch.reused_count, 'result')}." * bool(batch.reused_count)
        print(f"{format_count(len(batch.slides), 'slide')}: {totals}.{reused_suffix}")
        print(f"Wrote results.csv and regions.csv in {output_directory}. The `notes` column has the caveats.")
    raise typer.Exit(int(bool(failures)))
