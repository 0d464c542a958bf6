"""Covey provides federated learning for fleets of small, heterogeneous, unreliable boards.

Every command has a corresponding function in this package. An error that the user can correct raises `CoveyError`.
"""

from typing import TYPE_CHECKING

from covey import installation

installation.check_not_shadowed(["fleet_protocol"])

from fleet_protocol.errors import CoveyError
from fleet_protocol.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from coordinator.methods.preset import Preset
    from coordinator.methods.recipe import Recipe
    from coordinator.methods.registry import register_method
    from coordinator.state.summary import RunSummary
    from covey.broker_setup import broker_config
    from covey.emulation import Images, emulate, write_fleet
    from covey.enrolment import enroll, enroll_fleet, enroll_keyholder, revoke
    from covey.flashing import flash
    from covey.keyholder.service import Keyholder
    from covey.method_catalogue import methods
    from covey.partitioning import partition
    from covey.preflight.checker import check
    from covey.project_init import init
    from covey.reports import report
    from covey.run_control import pause, resume, rollback
    from covey.runner import demo, run
    from covey.selector import train_selector
    from covey.simulation import simulate
    from covey.simulation.comparison import compare
    from covey.skew_analysis import skew
    from covey.stored_runs import export, history, kept_versions, status
    from covey.upgrades import cancel_upgrade, sign, upgrade
    from edge_agent.inference.predictor import Predictor

__all__ = [
    "CoveyError",
    "Images",
    "Keyholder",
    "Predictor",
    "Preset",
    "Recipe",
    "RunSummary",
    "broker_config",
    "cancel_upgrade",
    "check",
    "compare",
    "demo",
    "emulate",
    "enroll",
    "enroll_fleet",
    "enroll_keyholder",
    "export",
    "flash",
    "history",
    "init",
    "kept_versions",
    "methods",
    "partition",
    "pause",
    "register_method",
    "report",
    "resume",
    "revoke",
    "rollback",
    "run",
    "sign",
    "simulate",
    "skew",
    "status",
    "train_selector",
    "upgrade",
    "write_fleet",
]

_NAMES_BY_MODULE = {
    "coordinator.methods.preset": ["Preset"],
    "coordinator.methods.registry": ["register_method"],
    "coordinator.methods.recipe": ["Recipe"],
    "coordinator.state.summary": ["RunSummary"],
    "covey.broker_setup": ["broker_config"],
    "covey.method_catalogue": ["methods"],
    "covey.preflight.checker": ["check"],
    "covey.emulation": ["Images", "emulate", "write_fleet"],
    "covey.enrolment": ["enroll", "enroll_fleet", "enroll_keyholder", "revoke"],
    "covey.flashing": ["flash"],
    "covey.keyholder.service": ["Keyholder"],
    "covey.reports": ["report"],
    "covey.runner": ["demo", "run"],
    "covey.selector": ["train_selector"],
    "covey.simulation": ["simulate"],
    "covey.simulation.comparison": ["compare"],
    "covey.partitioning": ["partition"],
    "covey.skew_analysis": ["skew"],
    "covey.run_control": ["pause", "resume", "rollback"],
    "covey.stored_runs": ["export", "history", "kept_versions", "status"],
    "covey.project_init": ["init"],
    "covey.upgrades": ["cancel_upgrade", "sign", "upgrade"],
    "edge_agent.inference.predictor": ["Predictor"],
}

_AGENT_NAMES = ("Keyholder", "Predictor")
"""An agent-only install provides these names, on any supported Python."""

if not TYPE_CHECKING:
    _import_name = create_lazy_getattr(__name__, _NAMES_BY_MODULE)

    def __getattr__(name: str) -> object:
        if name in _AGENT_NAMES:
            installation.check_agent_installation()
        elif name in __all__:
            installation.check_coordinator_installation()
        value = globals()[name] = _import_name(name)
        return value
