"""Writes a run as one self-contained file: the dashboard's page, or a CSV table of its records."""

from pathlib import Path
from typing import TYPE_CHECKING

from coordinator.dashboard.csv_tables import CSV_TABLES, render_csv
from coordinator.dashboard.html_page import render_page
from coordinator.dashboard.run_records import RunRecords
from coordinator.dashboard.snapshot import build_dashboard_snapshot
from coordinator.state.summary import RunLabel
from covey.stored_runs import open_workspace
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import is_directory_locked, write_atomically

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides


def report(
    folder: str | Path,
    output: str | Path = "report.html",
    *,
    run: int | None = None,
    table: str | None = None,
    overrides: SettingOverrides | None = None,
) -> Path:
    """Write a self-contained `.html` page, or a `table` as `.csv`: by default the metrics. The run may be live."""
    write_run_report(folder, Path(output), run, table, overrides)
    return Path(output)


def write_run_report(
    project_directory: str | Path,
    output_path: Path,
    run_number: int | None,
    table: str | None,
    overrides: SettingOverrides | None,
) -> RunLabel:
    """Implement `report`, and return the label of the run that was written."""
    suffix = output_path.suffix.lower()
    if suffix not in (".html", ".htm", ".csv"):
        raise CoveyError(f"The output file {output_path.name} has an unsupported extension.", hint="Use .html or .csv.")
    if table is not None and table not in CSV_TABLES:
        from coordinator.project import suggest_closest_name

        raise CoveyError(f"There is no table {table!r}.", hint=suggest_closest_name(table, CSV_TABLES))
    if table and suffix != ".csv":
        raise CoveyError(
            f"The table {table} is written as CSV, but the output file is {output_path.name}.",
            hint=f"Add -o {table}.csv.",
        )
    if output_path.is_dir():
        raise CoveyError(f"The output path {output_path} is a directory.", hint="Name a file to write.")
    with open_workspace(project_directory, overrides).open_run(run_number) as store:
        label = store.label
        records = RunRecords.from_store(store, is_running=is_directory_locked(store.run_directory))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    content = (
        render_csv(table or "metrics", records) if suffix == ".csv" else render_page(build_dashboard_snapshot(records))
    )
    write_atomically(output_path, content)
    return label
