"""The list of suites, with their command-line options."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from scripts.benchmarks.context import FIRST_SEED
from scripts.benchmarks.results import Measurement


@dataclass(frozen=True)
class Suite:
    summary: str
    function_path: str
    """`module:function` in this package. It is imported on demand, so that torch inflates no other suite's RSS."""
    options: Sequence[click.Parameter] = ()
    arguments: Mapping[str, object] = field(default_factory=dict)
    """Fixed keyword arguments, where several suites share a function."""
    seed_count: int = 3
    """The default of `--seeds`. A suite with 0 has no such option."""
    first_seed: int = FIRST_SEED
    has_cases: bool = True

    def load_function(self) -> Callable[..., Iterator[Measurement]]:
        return pkgutil.resolve_name(f"{__package__}.{self.function_path}")


def _create_option(name: str, default: object, value_type: object, description: str) -> click.Option:
    return click.Option([name], default=default, type=value_type, help=description, show_default=True)


_COUNT_TYPE = click.IntRange(1)
_SECONDS_TYPE = click.FloatRange(0, min_open=True)
_MODEL_OPTION = _create_option("--model", "2nn", click.Choice(["2nn", "lenet"]), "The model to train.")
_ATTACK_MODEL_OPTION = _create_option("--model", "small", click.Choice(["small", "2nn"]), "The model to train.")
_PLOT_OPTION = _create_option(
    "--plot", None, click.Path(dir_okay=False, path_type=Path), "Also plot the trials to this file."
)
_METHOD_OPTION = click.Option(["--method", "methods"], multiple=True, help="Replace the cases, as in fccl:strength=3.")
_FLOWER_OPTIONS = (
    _create_option("--framework", None, click.Choice(["Covey", "Flower"], case_sensitive=False), "Run only this one."),
    _create_option("--seconds", None, _SECONDS_TYPE, "The duration of the cases that observe for a fixed time."),
    _create_option("--connections", 1000, _COUNT_TYPE, "The number of agents in the case `connections`."),
    click.Option(["--set", "overrides"], multiple=True, metavar="KEY=VALUE", help="Change a setting of `covey run`."),
)
_STEP_OPTIONS = (
    _create_option("--seconds", 5.0, _SECONDS_TYPE, "How long to time each model."),
    _create_option("--batch-size", 32, _COUNT_TYPE, "Samples in a step."),
    _create_option("--optimiser", "sgd", click.Choice(["sgd", "momentum", "adam"]), "The optimiser of both sides."),
)
_CACHE_OPTIONS = (
    _create_option("--project", None, click.Path(exists=True, path_type=Path), "Default: `image-folders`, downloaded."),
    _create_option("--samples", 192, _COUNT_TYPE, "The number of training samples."),
    _create_option("--epochs", 10, click.IntRange(2), "The length of the job."),
    _create_option(
        "--image-size", None, _COUNT_TYPE, "The images' width and height in pixels. Default: the project's."
    ),
)

SUITES = {
    "flower": Suite("Covey beside Flower, on real processes.", "flower.suite:measure_frameworks", _FLOWER_OPTIONS),
    "mixed": Suite(
        "Time to 80 % against tuned baselines, with 2NN.",
        "simulated.convergence:measure_mixed_fleet",
        [_PLOT_OPTION],
        {"model": "2nn"},
    ),
    "mixed-lenet": Suite(
        "Time to 80 % against tuned baselines, with LeNet.",
        "simulated.convergence:measure_mixed_fleet",
        [_PLOT_OPTION],
        {"model": "lenet"},
    ),
    "tune": Suite(
        "The grid search for the baselines' rates.",
        "simulated.convergence:measure_tuning_grid",
        [_MODEL_OPTION],
        seed_count=2,
        first_seed=0,
    ),
    "methods": Suite("Every general method, untuned.", "simulated.convergence:measure_methods", [_PLOT_OPTION]),
    "ordering": Suite("FedAvg's rounds by local work and split.", "simulated.convergence:measure_local_work"),
    "traffic": Suite("Bytes to 80 %, and the cost of compression.", "simulated.convergence:measure_traffic"),
    "ablation": Suite("The default method without one part at a time.", "simulated.ablation:measure_ablation"),
    "other-fleets": Suite("The mixed fleet with one change.", "simulated.ablation:measure_other_fleets"),
    "churn": Suite(
        "Time to 80 % with a third of the fleet offline.", "simulated.membership:measure_churn", [_MODEL_OPTION]
    ),
    "newcomer": Suite(
        "A device with new classes joins late.", "simulated.membership:measure_arrival", arguments={"returning": False}
    ),
    "long-absence": Suite(
        "A device with its own classes returns.", "simulated.membership:measure_arrival", arguments={"returning": True}
    ),
    "slow-owners": Suite(
        "Classes that only slow devices hold.", "simulated.membership:measure_slow_owners", [_MODEL_OPTION]
    ),
    "attacks": Suite("One Byzantine device in ten.", "simulated.attacks:measure_one_attacker", [_ATTACK_MODEL_OPTION]),
    "attacks-fifth": Suite(
        "Two Byzantine devices in ten.", "simulated.attacks:measure_two_attackers", [_ATTACK_MODEL_OPTION]
    ),
    "drift": Suite("The methods against client drift.", "simulated.drift:measure_drift"),
    "personal": Suite(
        "Personal models on Fashion-MNIST.", "simulated.personal:measure_personal", arguments={"task": "fashion-mnist"}
    ),
    "personal-sensors": Suite(
        "Personal models on sensor logs.", "simulated.personal:measure_personal", arguments={"task": "sensors"}
    ),
    "groups": Suite("A model for each group of devices.", "simulated.groups:measure_groups"),
    "group-options": Suite("The optional parts of `specialists`.", "simulated.groups:measure_group_options"),
    **{
        f"forgetting-{model}": Suite(
            f"Forgetting after the data changes ({model}).",
            "simulated.forgetting:measure_forgetting",
            arguments={"model": model},
        )
        for model in ("digits", "2nn", "prompts")
    },
    **{
        f"architectures-{skew}": Suite(
            f"Three architectures on skewed {skew}.",
            "simulated.architectures:measure_architectures",
            [_METHOD_OPTION],
            {"skew": skew},
        )
        for skew in ("classes", "domains")
    },
    "selection": Suite("Learned against random device selection.", "simulated.selection:measure_selection"),
    "privacy-budgets": Suite("Accuracy under a privacy budget.", "simulated.privacy:measure_budgets"),
    "privacy-masking": Suite("Time and traffic under masking.", "simulated.privacy:measure_masking"),
    "overhead": Suite("The simulator's CPU time beyond training.", "simulated.costs:measure_overhead", seed_count=0),
    "scale": Suite("100 to 10,000 simulated devices.", "simulated.costs:measure_scale", seed_count=0),
    "agreement": Suite(
        "Simulated against emulated time to 80 %.",
        "simulated.costs:measure_agreement",
        [_create_option("--step-seconds", 1 / 30, _SECONDS_TYPE, "The duration of a step at slowdown 1.")],
        has_cases=False,
    ),
    "chaos": Suite(
        "Random kills of agents, coordinator and broker.",
        "recovery.chaos:measure_chaos",
        [_create_option("--kills", 100, _COUNT_TYPE, "The number of kills.")],
        seed_count=1,
        first_seed=0,
        has_cases=False,
    ),
    "soak": Suite(
        "Memory and disk over a long run with churn.",
        "recovery.soak:measure_soak",
        [_create_option("--updates", 10_000, click.IntRange(100), "The length of the run.")],
        seed_count=0,
        has_cases=False,
    ),
    "thin-link": Suite(
        "A 5 MB model over an intermittent 256 kbit/s link.",
        "recovery.slow_link:measure_slow_link",
        seed_count=0,
        has_cases=False,
    ),
    "restart": Suite(
        "From an agent's restart to its first step.",
        "recovery.agent_storage:measure_restart",
        [_create_option("--trials", 10, _COUNT_TYPE, "The number of restarts.")],
        seed_count=0,
        has_cases=False,
    ),
    "writes": Suite(
        "The bytes that an agent writes to storage.",
        "recovery.agent_storage:measure_writes",
        [_create_option("--seconds", 600, click.IntRange(240), "How long to observe.")],
        seed_count=0,
        has_cases=False,
    ),
    **{
        name: Suite(summary, "components.step:measure_steps", _STEP_OPTIONS, {"model_set": name}, seed_count=0)
        for name, summary in (
            ("step", "A training step against eager torch."),
            ("step-others", "A training step of six further models."),
        )
    },
    "cache": Suite(
        "A frozen backbone with and without its cache.",
        "components.backbone_cache:measure_backbone_cache",
        _CACHE_OPTIONS,
        seed_count=0,
        has_cases=False,
    ),
    "readers": Suite("Each data reader at two sizes.", "components.readers:measure_readers", seed_count=0),
    "commands": Suite("Each command on two projects.", "components.commands:measure_commands", seed_count=0),
    "long-runs": Suite("Reading a run with a full history.", "components.long_runs:measure_long_runs", seed_count=0),
    "codecs": Suite("Each codec at two model sizes.", "components.aggregation:measure_codecs", seed_count=0),
    "aggregation": Suite("The server side of each method.", "components.aggregation:measure_aggregation", seed_count=0),
    "masking-cpu": Suite(
        "The CPU time of clipping, masks and noise.",
        "components.masking:measure_masking_cpu",
        seed_count=0,
        has_cases=False,
    ),
    "sample-recovery": Suite("Samples recovered from one update.", "components.sample_recovery:measure_recovery"),
}
