"""Tests Covey as users install it: built from the repository's files, in a new virtual environment."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import LIBRARY_DIRECTORY

REPOSITORY_ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.skipif(not shutil.which("git"), reason="needs git"), pytest.mark.timeout(900)]


def run_checked(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Commit the working tree to a new repository, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    listing = run_checked("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY_ROOT)
    for relative_path in listing.splitlines():
        if (REPOSITORY_ROOT / relative_path).is_file():
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY_ROOT / relative_path, directory / relative_path)
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run_checked("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    run_checked(sys.executable, "-m", "build", "--outdir", output_directory, repository)
    return next(output_directory.glob("*.whl"))


def install_in_new_environment(environment_directory, *pip_arguments):
    """Create a virtual environment, run `pip install` in it, and return its `bin` directory."""
    run_checked(sys.executable, "-m", "venv", environment_directory)
    bin_directory = environment_directory / "bin"
    run_checked(bin_directory / "pip", "install", "--constraint", REPOSITORY_ROOT / "constraints.txt", *pip_arguments)
    return bin_directory


def assert_demo_succeeds(bin_directory, work_directory):
    # A user's module in the working directory must not shadow Covey's package of the same name.
    (work_directory / "coordinator.py").write_text("raise SystemExit('shadowed')")
    summary = json.loads(run_checked(bin_directory / "covey", "demo", "--json", cwd=work_directory))
    assert summary["accuracy"] >= 0.9


def test_wheel_contains_all_files_needed_by_demo(wheel, tmp_path):
    bin_directory = install_in_new_environment(tmp_path / "env", "--no-deps", wheel)
    (site_packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    # A .pth file shares this environment's libraries without activating its editable install.
    (site_packages / "shared.pth").write_text(str(LIBRARY_DIRECTORY))
    assert not (site_packages / "models").exists()
    assert_demo_succeeds(bin_directory, tmp_path)


@pytest.mark.full
def test_install_without_extras_provides_only_agent(wheel, tmp_path):
    bin_directory = install_in_new_environment(tmp_path / "env", wheel)
    packages = json.loads(run_checked(bin_directory / "pip", "list", "--format=json"))
    package_names = {package["name"] for package in packages}
    assert "onnxruntime" in package_names
    assert package_names.isdisjoint({"torch", "onnx", "scikit-learn"})
    assert "--data" in run_checked(bin_directory / "covey-agent", "run", "--help")
    assert "agent alone" in subprocess.run([bin_directory / "covey", "demo"], capture_output=True, text=True).stderr


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_in_new_environment(source, wheel, repository, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+{repository.as_uri()}"
    bin_directory = install_in_new_environment(tmp_path / "env", f"covey[coordinator] @ {url}")
    assert_demo_succeeds(bin_directory, tmp_path)
    shutil.rmtree(tmp_path / "env")
