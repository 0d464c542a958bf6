"""Runs the agent's tests on several supported Python versions, with the wheels that `covey flash` selects."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from covey.flashing.agent_wheel import build_agent_wheel
from covey.flashing.platforms import BoardPlatform
from covey.flashing.wheels import fetch_wheels
from tests.covey.flashing.emulated_boards import BOARD_CACHE_DIRECTORY
from tests.integration.test_installation import repository, wheel  # noqa: F401
from tests.support.processes import BIN_DIRECTORY

REPOSITORY_ROOT = Path(__file__).parents[3]
REQUIREMENTS_BY_PYTHON = {"3.10": ["onnxruntime==1.23.*", "numpy<2"], "3.13": ["numpy>=2"], "3.14": ["numpy>=2"]}
# torch is omitted, as on a board.
TEST_LIBRARIES = ["hypothesis", "pillow", "psutil", "pytest", "pytest-timeout"]
# The coordinator needs Python 3.14, so a test that imports it can run only the agent's process on another Python.
IMPORTS_COORDINATOR = re.compile(
    r"^(from|import) (coordinator|covey|torch|tests\.support\.(memory_fleet|processes))\b", re.M
)
UNIT_TEST_FILES = [
    str(file.relative_to(REPOSITORY_ROOT / "tests"))
    for pattern in (
        "edge_agent/test_*.py",
        "model_runtime/test_*.py",
        "fleet_protocol/test_*.py",
        "fleet_protocol/parser_properties.py",
    )
    for file in sorted((REPOSITORY_ROOT / "tests").glob(pattern))
    # test_fuzzing.py imports the coordinator in a child process.
    if not IMPORTS_COORDINATOR.search(file.read_text()) and file.name != "test_fuzzing.py"
]
PROCESS_TEST_FILES = [
    "edge_agent/test_heterogeneous_devices.py",
    "edge_agent/test_doctor.py",
    "edge_agent/test_startup.py",
    "integration/test_run_command.py",
    "integration/test_on_device_evaluation.py",
    "integration/test_broker_recovery.py",
]
TORCH_TEST_EXPRESSION = "torch or another_model_file"

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        not all((BOARD_CACHE_DIRECTORY / f"python{version}").exists() for version in REQUIREMENTS_BY_PYTHON),
        reason="needs scripts/board-tools",
    ),
]


def run_checked(*arguments):
    result = subprocess.run(list(map(str, arguments)), cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def run_tests(python, files, directory, *options):
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", directory / "tests", *options]
    print(run_checked(python, *arguments, *(f"tests/{file}" for file in files)).splitlines()[-1])


@pytest.fixture(scope="module", params=REQUIREMENTS_BY_PYTHON)
def agent_bin_directory(request, tmp_path_factory):
    """Install the agent in a new environment for one Python version, and return its `bin` directory."""
    directory = tmp_path_factory.mktemp("python")
    version = request.param
    run_checked(BOARD_CACHE_DIRECTORY / f"python{version}/bin/python", "-m", "venv", directory / "env")
    platform = BoardPlatform(sysconfig.get_platform().rpartition("-")[2], version, "2.35")
    agent_wheel = build_agent_wheel(directory)
    wheels = fetch_wheels(platform, list(map(Requirement, REQUIREMENTS_BY_PYTHON[version])), agent_wheel)
    run_checked(directory / "env/bin/pip", "install", "--no-index", agent_wheel, *wheels)
    print(version, [path.name for path in wheels if path.name.startswith(("numpy", "onnxruntime"))])
    return directory / "env/bin"


def test_agent_process_tests_pass_on_supported_python(agent_bin_directory, tmp_path):
    """The tests use the executables beside their interpreter, so this environment links the agent under test there."""
    environment = tmp_path / "environment"
    run_checked(sys.executable, "-m", "venv", "--without-pip", environment)
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "shared.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    (environment / "bin/covey").symlink_to(BIN_DIRECTORY / "covey")
    (environment / "bin/covey-agent").symlink_to(agent_bin_directory / "covey-agent")
    run_tests(environment / "bin/python", PROCESS_TEST_FILES, tmp_path, "-k", f"not ({TORCH_TEST_EXPRESSION})")


def test_agent_unit_tests_pass_on_supported_python(agent_bin_directory, tmp_path):
    constraints_path = tmp_path / "constraints.txt"
    constraints_path.write_text(run_checked(agent_bin_directory / "pip", "list", "--format=freeze"))
    run_checked(
        agent_bin_directory / "pip", "install", "--only-binary=:all:", "--constraint", constraints_path, *TEST_LIBRARIES
    )
    options = ["--noconftest", "-p", "tests.support.hypothesis_profile", "-m", "not full"]
    run_tests(agent_bin_directory / "python", UNIT_TEST_FILES, tmp_path, *options)


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_coordinator_extra_on_older_python_names_required_version(version, wheel, tmp_path):  # noqa: F811
    run_checked(BOARD_CACHE_DIRECTORY / f"python{version}/bin/python", "-m", "venv", tmp_path / "env")
    run_checked(tmp_path / "env/bin/pip", "install", f"{wheel}[coordinator]")
    result = subprocess.run([tmp_path / "env/bin/covey", "demo"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Covey's coordinator needs Python 3.14, and this is {version},")
    assert len(result.stderr.splitlines()) == 1
    assert "Usage:" in run_checked(tmp_path / "env/bin/covey", "keyholder", "run", "--help")
    run_checked(tmp_path / "env/bin/python", "-I", "-c", "from covey import Keyholder, Predictor")
