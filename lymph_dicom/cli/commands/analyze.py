"""The `analyze` command, which needs no service and no database."""

import re
from pathlib import Path
from typing import Annotated

import typer

import lymph_dicom
from lymph_dicom.cli.output import JsonFlag, print_json, show_progress
from lymph_dicom.cli.result_formatting import print_summary
from lymph_dicom.errors import SettingsError

commands = typer.Typer()

ModelOption = Annotated[Path | None, typer.Option("--model", help="A model directory that train wrote.")]
RoiLabelOption = Annotated[
    list[str] | None,
    typer.Option("--roi-label", help="Use only the regions with this label; repeatable."),
]
MppOption = Annotated[float | None, typer.Option("--mpp", help="µm per pixel. Overrides the file's value.")]
SpeciesOption = Annotated[str | None, typer.Option("--species", help="Overrides the slide's species.")]
AnalysisOption = Annotated[
    str,
    typer.Option(
        "--analysis", envvar="LYMPH_DICOM_ANALYSIS", help="The method to apply; see docs/methods.md."
    ),
]
TumourModelOption = Annotated[
    Path | None,
    typer.Option(
        "--tumour-model",
        envvar="LYMPH_DICOM_TUMOUR_MODEL",
        help="A skin-tumour model: select the fields inside its tumour map.",
    ),
]
CentroblastsOption = Annotated[
    str | None,
    typer.Option(
        "--centroblasts",
        metavar="N,N,...",
        help="follicular-grade: the counts of ten fields, for the WHO grade.",
    ),
]
MarkerOption = Annotated[
    list[str] | None,
    typer.Option("--marker", help="morphometry: CD8=positive, CD56=negative and so on; repeatable."),
]
LymphoidFlag = Annotated[
    bool,
    typer.Option("--lymphoid", help="nuclear-size: state that the tissue is lymphoid, and skip its check."),
]
TissueModelOption = Annotated[
    Path | None, typer.Option("--tissue-model", help="nuclear-size: a model that train tissue wrote.")
]
MitosisModelOption = Annotated[
    Path | None, typer.Option("--mitosis-model", help="nuclear-size: a model that train mitoses wrote.")
]
ProfileOption = Annotated[
    str,
    typer.Option(
        "--profile", envvar="LYMPH_DICOM_PROFILE", help="default, count, who, or a file that calibrate wrote."
    ),
]
DefaultSpeciesOption = Annotated[
    str,
    typer.Option(
        "--default-species",
        envvar="LYMPH_DICOM_DEFAULT_SPECIES",
        help="Applies if the slide states no species.",
    ),
]


@commands.command("analyze")
def analyze_slide(
    slide: Annotated[Path, typer.Argument(help="A DICOM file or directory, a vendor slide, or an image.")],
    roi_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--roi", help="An ROI file; repeatable. By default the regions are selected automatically."
        ),
    ] = None,
    roi_labels: RoiLabelOption = None,
    mpp: MppOption = None,
    species: SpeciesOption = None,
    default_species: DefaultSpeciesOption = "dog",
    analysis: AnalysisOption = "nuclear-size",
    model: ModelOption = None,
    profile: ProfileOption = "default",
    tumour_model: TumourModelOption = None,
    companion: Annotated[
        Path | None, typer.Option("--cd20", help="follicular-grade: the block's CD20 slide.")
    ] = None,
    companion_mpp: Annotated[
        float | None, typer.Option("--cd20-mpp", help="µm per pixel of the CD20 slide.")
    ] = None,
    centroblasts: CentroblastsOption = None,
    markers: MarkerOption = None,
    lymphoid: LymphoidFlag = False,
    tissue_model: TissueModelOption = None,
    mitosis_model: MitosisModelOption = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", file_okay=False, help="A directory for the output files.")
    ] = None,
    outputs: Annotated[
        str | None,
        typer.Option(
            "--outputs",
            envvar="LYMPH_DICOM_OUTPUTS",
            help="Write only these, of seg,sr,ann,pdf,map,json,geojson,csv,regions,picture,report.",
        ),
    ] = None,
    laboratory: Annotated[
        str,
        typer.Option(
            "--laboratory",
            envvar="LYMPH_DICOM_LABORATORY",
            help="The header of the PDF report: the laboratory's name, then address lines.",
        ),
    ] = "",
    as_json: JsonFlag = False,
) -> None:
    """Analyze one slide and print its verdict."""
    from lymph_dicom.analyses.follicular_grade.parameters import parse_counts
    from lymph_dicom.analyses.morphometry.parameters import parse_markers

    if roi_labels and not roi_paths:
        raise typer.BadParameter("--roi-label selects among the regions of --roi, so give that too.")
    parameters = {
        "centroblast_counts": () if centroblasts is None else parse_counts(centroblasts),
        "markers": parse_markers(markers or ()),
        "lymphoid": lymphoid,
        "tissue_model": tissue_model,
        "mitosis_model": mitosis_model,
    }
    output_names = parse_output_names(outputs) if output_directory and outputs is not None else None
    with show_progress("Analyzing") as progress, _open_single_slide(slide, mpp) as reader:
        result = lymph_dicom.analyze(
            reader,
            roi_paths or (),
            analysis=analysis,
            model=model,
            profile=profile,
            species=species,
            default_species=default_species,
            roi_labels=roi_labels or (),
            parameters=parameters,
            tumour_model=tumour_model,
            companion=companion,
            companion_mpp=companion_mpp,
            progress=progress,
        )
        paths = (
            lymph_dicom.write_outputs(
                result, output_directory, outputs=output_names, slide=reader, laboratory=laboratory
            )
            if output_directory
            else []
        )
    if output_directory and not paths:
        raise SettingsError("None of those --outputs can be written. DICOM outputs need a DICOM slide.")
    (print_json if as_json else print_summary)(result.to_dict())
    if paths and not as_json:
        print(f"\nWrote {', '.join(path.name for path in paths)} in {output_directory}")


def _open_single_slide(path: Path, mpp: float | None) -> "lymph_dicom.SlideReader":
    """Open `path`, and point to `batch` if it is a manifest or a directory that is not one slide."""
    from lymph_dicom.slides.errors import AmbiguousSlideError, NotASlideError

    hint = f"For many slides, run `lymph-dicom batch {path} --out DIR`."
    if path.suffix.lower() in (".csv", ".tsv"):
        raise NotASlideError(f"{path.name} is a table, not a slide. {hint}")
    try:
        return lymph_dicom.open_slide(path, mpp=mpp)
    except (AmbiguousSlideError, NotASlideError) as error:
        if path.is_dir():
            raise type(error)(f"{error} {hint}") from error
        raise


def parse_output_names(text: str) -> list[str]:
    """Parse a comma-separated or JSON list, and validate it before the analysis, which can be slow."""
    from lymph_dicom.outputs.types import parse_output_types

    names = re.findall(r"\w+", text.lower())
    return list(parse_output_types(names))
