"""Registers the administration commands."""

import typer

from lymph_dicom.cli.commands import audit, cases, corrections, database, export, reprocess, status

commands = typer.Typer()
for module in (status, cases, reprocess, corrections, audit, export, database):
    commands.add_typer(module.commands)
