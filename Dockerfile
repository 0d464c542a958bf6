# This file builds two targets, `agent` and `coordinator`. See docs/how-to/run-in-containers.md.

# Any Debian image with `python3.14` and its venv module works.
ARG BASE_IMAGE=python:3.14-slim-trixie

FROM ${BASE_IMAGE} AS tools
# If this is empty, pip uses its default index.
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# pip has a separate environment, which is not copied to the final images.
RUN python3.14 -m venv /opt/tools && python3.14 -m venv --without-pip /opt/covey
WORKDIR /source

# The library layers depend only on these lists, so that other changes to Covey do not invalidate their cache.
FROM tools AS requirements
COPY pyproject.toml ./
RUN python3.14 -c "import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('pyproject.toml').read_text())['project']; \
pathlib.Path('agent.txt').write_text('\n'.join(project['dependencies'] + project['optional-dependencies']['images'])); \
pathlib.Path('coordinator.txt').write_text('\n'.join(project['optional-dependencies']['coordinator']))"

FROM tools AS agent-libraries
ARG PIP_INDEX_URL
COPY --from=requirements /source/agent.txt ./
RUN /opt/tools/bin/pip --python /opt/covey/bin/python install --requirement agent.txt

FROM agent-libraries AS coordinator-libraries
ARG PIP_INDEX_URL
# The URL of an index of torch's CPU builds. If this is empty, PyTorch's official index is tried.
ARG TORCH_INDEX_URL
COPY --from=requirements /source/coordinator.txt ./
COPY constraints.txt scripts/install-cpu-torch ./
RUN ./install-cpu-torch /opt/tools/bin/pip /opt/covey/bin/python \
    && /opt/tools/bin/pip --python /opt/covey/bin/python install \
        --constraint constraints.txt --requirement coordinator.txt \
    && rm -rf /opt/covey/lib/python3*/site-packages/torch/include /opt/covey/lib/python3*/site-packages/torch/test

FROM tools AS package
ARG PIP_INDEX_URL
COPY . .
RUN /opt/tools/bin/pip --python /opt/covey/bin/python install --no-deps .

FROM ${BASE_IMAGE} AS runtime
# USER and HOME are set because the container may run with a UID that has no passwd entry.
ENV PATH=/opt/covey/bin:$PATH PYTHONUNBUFFERED=1 ORT_DISABLE_TELEMETRY=1 USER=covey HOME=/tmp
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home covey \
    && install --directory --owner covey --group covey /device /project

FROM runtime AS coordinator
# Debian keeps only the newest build of a package, so a pinned version would soon be unavailable.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends mosquitto \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*
COPY --from=coordinator-libraries /opt/covey /opt/covey
COPY --from=package /opt/covey /opt/covey
USER 10001:10001
WORKDIR /project
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["python", "-I", "-m", "covey.containers.health"]
ENTRYPOINT ["covey"]
CMD ["run", "."]

FROM runtime AS agent
COPY --from=agent-libraries /opt/covey /opt/covey
COPY --from=package /opt/covey /opt/covey
# The health file is in memory, so that the health check causes no writes to a board's SD card.
ENV COVEY_HEALTH_FILE=/dev/shm/covey-agent-health
USER 10001:10001
WORKDIR /device
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s CMD ["python", "-I", "-m", "edge_agent.health"]
ENTRYPOINT ["covey-agent"]
CMD ["run", "device.bundle", "--data", "data", "--state", "state", "--stay"]
