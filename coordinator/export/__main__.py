"""`python -m coordinator.export DIRECTORY` reads an `ExportRequest` from standard input and exports to DIRECTORY."""

import gc
import sys
import traceback
from pathlib import Path

from coordinator.export.imported_modules import write_imported_modules
from coordinator.export.request import ERROR_FILE, ExportRequest
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically


def main(output_directory: Path) -> int:
    request = ExportRequest.model_validate_json(sys.stdin.read())
    # Importing torch allocates a million objects that all stay reachable, so garbage collection only costs time.
    gc.disable()
    from coordinator.export.exporter import export_model

    gc.freeze()
    gc.enable()
    try:
        export_model(request, output_directory)
    except CoveyError as error:
        traceback.print_exc()
        write_atomically(output_directory / ERROR_FILE, " ".join(str(error).split()).encode())
        return 2
    write_imported_modules(output_directory, request.project_directory or request.model_file.parent)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
