"""Declares the keywords of `covey.flash`, grouped by the component that reads them. Every keyword is optional."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypedDict

from coordinator.project import SettingOverrides
from covey.flashing.wifi import Wifi


class EnrolmentOptions(TypedDict, total=False):
    """These keywords determine the board's identity in the project."""

    name: str | None
    """The device name, or the name prefix of a fleet. The default is the host name, or an unused name."""
    fleet: bool | None
    """Whether to install a token with which many boards enrol themselves."""
    uses: int
    """The number of boards that the token can enrol. The default is 50."""
    days: float
    """The lifetime of the token. The default is 30 days."""
    replace: bool
    """Whether to reuse an enrolled name, which revokes its previous bundle."""
    allow_upgrades: bool
    """Whether `covey upgrade` may replace the agent."""
    overrides: SettingOverrides | None
    """Settings that override those in `covey.toml`."""


class AgentServiceOptions(TypedDict, total=False):
    """These keywords configure the agent's service. Those without a docstring set the agent option of the same name."""

    data: str | None
    """The data path on the board. A relative path starts at `/srv/covey`."""
    copy: Sequence[str | Path]
    """Local files and directories to copy to `/srv/covey`."""
    extras: Sequence[str]
    """Covey extras, pip requirements or wheel paths to install with the agent."""
    torch_model: str | Path | None
    """A local model file to copy to the board and train with torch."""
    threads: int | None
    max_memory_mb: int | None
    max_weights: int | None
    min_samples: int | None
    hours: str | None
    share: Sequence[str]
    require: Sequence[str]
    keyholder: str | None
    epsilon: float | None
    delta: float | None


class BoardOsOptions(TypedDict, total=False):
    """These keywords configure the operating system on a card or an image."""

    hostname: str | None
    wifi: Wifi | None
    ssh_key: str | Path | None
    """A public key file. SSH is enabled for that key."""


class FlashOptions(EnrolmentOptions, AgentServiceOptions, BoardOsOptions, total=False):
    """These are all the keywords of `covey.flash`, including those that depend on the type of target."""

    python: str | None
    """The board's Python version. The default is 3.11 and 3.13 for a card or an image, and `python3` on a host."""
    output: str | Path | None
    """The path of the flashed copy of an image."""
    ssh_options: Sequence[str]
    """`KEY=VALUE` arguments for `ssh -o`."""
    sudo_password: str | Callable[[str], str | None] | None
    """The password for sudo, or a function that takes a host's URL and returns its password or None."""
    dry_run: bool
    """Whether to list the changes without applying them."""
