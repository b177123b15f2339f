"""The `convert` command."""

from pathlib import Path
from typing import Annotated

import typer

import lymph_dicom
from lymph_dicom.cli.output import show_progress

commands = typer.Typer()


@commands.command("convert")
def convert_to_dicom(
    slide: Annotated[
        Path,
        typer.Argument(
            metavar="SLIDE", help="A vendor file (SVS, NDPI, MRXS, ...), a TIFF or a plain image."
        ),
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", file_okay=False, help="The directory for the DICOM files.")
    ],
    patient_id: Annotated[
        str, typer.Option("--patient-id", metavar="ID", help="The patient ID. Empty by default.")
    ] = "",
    patient_name: Annotated[
        str, typer.Option("--patient-name", metavar="NAME", help="The patient's name, as Family^Given.")
    ] = "",
    accession: Annotated[
        str,
        typer.Option(
            "--accession",
            metavar="NUMBER",
            help="Slides with the same patient and accession number form one study.",
        ),
    ] = "",
    species: Annotated[
        str, typer.Option("--species", metavar="NAME", help="The patient's species, such as dog.")
    ] = "",
    mpp: Annotated[
        float | None,
        typer.Option("--mpp", metavar="UM", help="The pixel size in µm. Overrides the value in the file."),
    ] = None,
    include_label: Annotated[
        bool,
        typer.Option("--include-label", help="Also write the label and macro images, which may show a name."),
    ] = False,
) -> None:
    """Convert a slide to a DICOM pyramid, and print the path of each file."""
    with show_progress("Converting") as progress:
        paths = lymph_dicom.convert_slide(
            slide,
            output_directory,
            patient_id=patient_id,
            patient_name=patient_name,
            accession=accession,
            species=species,
            mpp=mpp,
            include_label=include_label,
            progress=progress,
        )
    print(*paths, sep="\n")
