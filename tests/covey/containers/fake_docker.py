"""Emulates the `docker` command on machines where no engine can start, and runs each service's actual command.

Usage: `python fake_docker.py STATE_DIRECTORY ARGUMENT...`. `STATE_DIRECTORY/config.json` selects the backend: local
processes on one loopback address, or the images' contents with one network namespace each. No resource limits apply.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

STATE_DIRECTORY = Path(sys.argv[1])
CONFIG = json.loads((STATE_DIRECTORY / "config.json").read_text())
CONTAINERS_DIRECTORY = STATE_DIRECTORY / "containers"

# This module emulates the engine's DNS, and redirects listeners on 0.0.0.0 to loopback.
LOOPBACK_SITECUSTOMIZE_TEMPLATE = """
import socket
getaddrinfo = socket.getaddrinfo
bind = socket.socket.bind
to_loopback = lambda host: {address!r} if host in ("broker", "coordinator", "0.0.0.0") else host
socket.getaddrinfo = lambda host, *args, **kwargs: getaddrinfo(to_loopback(host), *args, **kwargs)
socket.socket.bind = lambda self, address: bind(self, (to_loopback(address[0]), *address[1:]))
"""


def run_command(*arguments):
    return subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True).stdout


class ProcessContainerBackend:
    def read_services(self, compose_file):
        services = json.loads(compose_file.read_text())["services"]
        for service in services.values():
            volume_fields = (volume.split(":") for volume in service["volumes"])
            service["volumes"] = [
                {"source": str(compose_file.parent / source), "target": target} for source, target, _ in volume_fields
            ]
        return services

    def build_image(self, tag, build_config):
        assert (Path(build_config["context"].replace("$$", "$")) / "Dockerfile").is_file()

    def create_containers(self, containers):
        (STATE_DIRECTORY / "sitecustomize.py").write_text(
            LOOPBACK_SITECUSTOMIZE_TEMPLATE.format(address=CONFIG["address"])
        )
        for name, container in containers.items():
            main_volume, *nested_volumes = container["volumes"]
            container["cwd"] = main_volume["source"]
            for volume in nested_volumes:
                mount_point = Path(main_volume["source"], os.path.relpath(volume["target"], main_volume["target"]))
                mount_point.rmdir()
                mount_point.symlink_to(volume["source"])
            if container["host"] == "broker":
                container["cwd"] = str(shutil.copytree(main_volume["source"], CONTAINERS_DIRECTORY / name / "home"))
                config = Path(container["cwd"], "mosquitto.conf")
                config.write_text(config.read_text().replace("0.0.0.0", CONFIG["address"]))

    def wrap_command(self, name, container, command):
        variables = [f"PYTHONPATH={STATE_DIRECTORY}", f"COVEY_HEALTH_FILE={CONTAINERS_DIRECTORY / name / 'health'}"]
        return ["env", f"--chdir={container['cwd']}", *variables, *command]

    def remove_container(self, name):
        pass


class NamespaceContainerBackend:
    """Runs each container in a network namespace. The bridge has one too, so the host's network is never modified."""

    def __init__(self):
        self.bridge_namespace = f"{CONFIG['prefix']}-bridge"
        self.buildah_command = ["buildah", *CONFIG["storage"]]

    def read_services(self, compose_file):
        return json.loads(run_command(CONFIG["compose"], "-f", compose_file, "config", "--format", "json"))["services"]

    def build_image(self, tag, build_config):
        arguments = [f"--build-arg={name}={value}" for name, value in build_config.get("args", {}).items()]
        run_command(
            *CONFIG["build"], *arguments, "--target", build_config["target"], "--tag", tag, build_config["context"]
        )

    def create_containers(self, containers):
        run_command("ip", "netns", "add", self.bridge_namespace)
        run_command("ip", "-n", self.bridge_namespace, "link", "add", "bridge0", "up", "type", "bridge")
        hosts = ["127.0.0.1 localhost"]
        for number, (name, container) in enumerate(containers.items(), 1):
            run_command("ip", "netns", "add", name)
            veth_options = ["type", "veth", "peer", "eth0", "netns", name]
            run_command("ip", "-n", self.bridge_namespace, "link", "add", f"v{number}", *veth_options)
            run_command("ip", "-n", self.bridge_namespace, "link", "set", f"v{number}", "up", "master", "bridge0")
            run_command("ip", "-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                run_command("ip", "-n", name, "link", "set", device, "up")
            hosts.append(f"192.0.2.{number} {container['host']}")
            run_command(*self.buildah_command, "from", "--pull-never", "--name", name, container["image"])
            (CONTAINERS_DIRECTORY / name / "shm").mkdir()
            (CONTAINERS_DIRECTORY / name / "shm").chmod(0o1777)
        (STATE_DIRECTORY / "hosts").write_text("\n".join(hosts) + "\n")

    def wrap_command(self, name, container, command):
        mounts = [f"{STATE_DIRECTORY / 'hosts'}:/etc/hosts:ro", f"{CONTAINERS_DIRECTORY / name / 'shm'}:/dev/shm"]
        mounts += [
            f"{volume['source']}:{volume['target']}:{'ro' if volume.get('read_only') else 'rw'}"
            for volume in container["volumes"]
        ]
        options = ["--isolation=chroot", "--network=host", "--no-hosts", "--cap-drop=all"]
        options += [f"--user={container['user']}", f"--workingdir={container['working_dir']}"]
        options += [f"--env={key}={value}" for key, value in container.get("environment", {}).items()]
        options += [f"--volume={mount}" for mount in mounts]
        return ["ip", "netns", "exec", name, *self.buildah_command, "run", *options, name, "--", *command]

    def remove_container(self, name):
        for command in (
            [*self.buildah_command, "rm", name],
            *(["ip", "netns", "delete", namespace] for namespace in (name, self.bridge_namespace)),
        ):
            subprocess.run(command, capture_output=True)


BACKEND = NamespaceContainerBackend() if "storage" in CONFIG else ProcessContainerBackend()


def create_containers(containers):
    for name in containers:
        (CONTAINERS_DIRECTORY / name).mkdir(parents=True)
    BACKEND.create_containers(containers)
    for name, container in containers.items():
        (CONTAINERS_DIRECTORY / name / "spec.json").write_text(json.dumps(container))


def read_container_spec(name):
    return json.loads((CONTAINERS_DIRECTORY / name / "spec.json").read_text())


def find_supervisor_process(name):
    """Return the shell that waits to record the container's exit status, or None if the container is not running."""
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        if not (CONTAINERS_DIRECTORY / name / "status").exists():
            return psutil.Process(int((CONTAINERS_DIRECTORY / name / "pid").read_text()))
    return None


def start_container(name):
    assert not find_supervisor_process(name), f"{name} is already running"
    container = read_container_spec(name)
    status_path = CONTAINERS_DIRECTORY / name / "status"
    status_path.unlink(missing_ok=True)
    command = BACKEND.wrap_command(name, container, container["entrypoint"] + container["command"])
    with (CONTAINERS_DIRECTORY / name / "log").open("ab") as log_file:
        process = subprocess.Popen(
            ["/bin/sh", "-c", '"$@"; echo $? >"$0.new"; mv "$0.new" "$0"', status_path, *command],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    (CONTAINERS_DIRECTORY / name / "pid").write_text(str(process.pid))


def stop_container(name, signal_number, grace_period_s):
    """Send `signal_number` to the service's process, and kill all its processes after `grace_period_s`."""
    deadline = time.monotonic() + grace_period_s
    program = read_container_spec(name)["entrypoint"][0]
    is_signal_sent = False
    while shell := find_supervisor_process(name):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in shell.children(recursive=True):
                if time.monotonic() > deadline:
                    process.kill()
                elif not is_signal_sent and program in [Path(argument).name for argument in process.cmdline()[:2]]:
                    process.send_signal(signal_number)
                    is_signal_sent = True
        time.sleep(0.02)


def inspect_container(name):
    status_path = CONTAINERS_DIRECTORY / name / "status"
    is_running = bool(find_supervisor_process(name))
    exit_code = int(status_path.read_text()) if status_path.exists() else 0
    is_oom_killed = exit_code == 137 and CONFIG.get("oom", False)
    return {"State": {"Running": is_running, "ExitCode": exit_code, "OOMKilled": is_oom_killed}}


def remove_all_containers():
    for directory in sorted(CONTAINERS_DIRECTORY.glob("*")):
        if (directory / "spec.json").exists():
            stop_container(directory.name, signal.SIGKILL, 0)
        BACKEND.remove_container(directory.name)
        shutil.rmtree(directory)


def main(arguments):
    with (STATE_DIRECTORY / "calls.jsonl").open("a") as calls:
        calls.write(json.dumps(arguments) + "\n")
    match arguments:
        case ["info", "--format", "{{json .}}"]:
            print(json.dumps(CONFIG.get("info", {"MemoryLimit": True, "CpuCfsQuota": True})))
        case ["compose", "version"]:
            pass
        case ["compose", "-p", _, "-f", file, "build"]:
            for service in BACKEND.read_services(Path(file)).values():
                if "build" in service:
                    BACKEND.build_image(service["image"], service["build"])
        case ["compose", "-p", _, "-f", file, "up", "--no-start", "--no-build"]:
            services = BACKEND.read_services(Path(file))
            create_containers(
                {service["container_name"]: service | {"host": host} for host, service in services.items()}
            )
        case ["compose", "-p", _, "-f", _, "down", "-t", _] | ["test-down"]:
            remove_all_containers()
        case ["start", *names]:
            for name in names:
                start_container(name)
        case ["kill", name]:
            assert find_supervisor_process(name), f"{name} is not running"
            stop_container(name, signal.SIGKILL, 5)
        case ["stop", "-t", seconds, name]:
            stop_container(name, signal.SIGTERM, int(seconds))
        case ["container", "inspect", *names]:
            print(json.dumps([inspect_container(name) for name in names]))
        case ["logs", "--tail", _, name]:
            print((CONTAINERS_DIRECTORY / name / "log").read_text(), end="")
        case ["exec", name, *command]:
            sys.exit(subprocess.run(BACKEND.wrap_command(name, read_container_spec(name), command)).returncode)
        case ["test-create", file]:
            create_containers(json.loads(Path(file).read_text()))
        case _:
            sys.exit(f"fake_docker.py does not support the arguments {arguments}")


main(sys.argv[2:])
