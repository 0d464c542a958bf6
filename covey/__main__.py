"""Implements the entry point of the `covey` command."""

import sys

from covey.installation import check_agent_installation, check_coordinator_installation
from fleet_protocol.lazy_imports import configure_fast_startup


def main() -> None:
    is_keyholder_command = sys.argv[1:2] == ["keyholder"]
    try:
        if is_keyholder_command:
            check_agent_installation()
        else:
            check_coordinator_installation()
    except ImportError as error:
        sys.exit(f"Error: {error}")
    configure_fast_startup()
    if is_keyholder_command:
        from covey.keyholder.cli import keyholder

        keyholder(sys.argv[2:], prog_name="covey keyholder")
    else:
        from covey.cli import cli

        cli(prog_name="covey")


if __name__ == "__main__":
    main()
