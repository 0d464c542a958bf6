"""Builds a package index of empty wheels, so that the quick tests run the real pip offline."""

import zipfile
from importlib import metadata

from packaging.requirements import Requirement


def make_wheel(output_directory, name, version="99", requires=(), tag="py3-none-any"):
    stem = f"{name.replace('-', '_').replace('.', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requires]
    wheel_path = output_directory / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(wheel_path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
    return wheel_path


def make_package_index(index_directory):
    requirements = map(Requirement, metadata.requires("covey"))
    names = {requirement.name for requirement in requirements if "extra" not in str(requirement.marker)}
    for name in [*names - {"numpy"}, "pip", "distributed", "torch", "for-old-pythons", "for-arm"]:
        make_wheel(index_directory, name)
    for python_tag in ("cp310", "cp311", "cp313"):
        for version in ("1.99", "99"):
            for machine in ("aarch64", "x86_64"):
                make_wheel(index_directory, "numpy", version, tag=f"{python_tag}-{python_tag}-manylinux_2_28_{machine}")
    marker_requirements = ["for-old-pythons; python_version < '3.11'", "for-arm; platform_machine == 'aarch64'"]
    make_wheel(index_directory, "reader", requires=["covey", *marker_requirements])
    make_wheel(index_directory, "covey", "99", requires=["unrelated-dependency"])
    make_wheel(index_directory, "only-for-pcs", tag="py3-none-manylinux_2_28_x86_64")
    return index_directory
