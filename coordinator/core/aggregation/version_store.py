"""Stores the published versions, and creates the patches that update a device to the latest version.

With compressed downloads, a version is the coordinator's exact weights after quantization. The rounding error never
accumulates, because every version is quantized from the exact weights.
"""

import math
from collections.abc import Iterable

from coordinator.methods.recipe import CompressionConfig
from fleet_protocol import codecs, tensors
from fleet_protocol.messages import WeightPatch
from fleet_protocol.transfer import Blob
from model_runtime.spec import ModelSpec, Vector

MAX_RECENT_VERSION_COUNT = 16
"""The number of versions kept for offline devices' jobs and, within `_MAX_RECENT_BYTES`, as bases for patches."""
_MAX_RECENT_BYTES = 64 * 2**20
_MAX_RELATIVE_STEP = 1 / 8
"""The largest quantization step, as a fraction of a tensor's root mean square."""


class ModelVersionStore:
    def __init__(
        self,
        spec: ModelSpec,
        compression: CompressionConfig,
        versions: dict[int, Blob],
        quantization_steps: list[float] | None,
    ) -> None:
        self.versions = dict(versions)
        self.quantization_steps = quantization_steps
        """The quantization step of each tensor in the latest version, or `None` if it is not quantized."""
        self._spec = spec
        self._compression = compression
        self._patches: dict[str | None, tuple[WeightPatch, Blob]] = {}
        self._last_delta: Vector | None = None
        self._last_weights = tensors.view_weights(self.latest_blob.data)

    @property
    def latest_version(self) -> int:
        return max(self.versions)

    @property
    def latest_blob(self) -> Blob:
        return self.versions[self.latest_version]

    def record_delta(self, delta: Vector) -> None:
        self._last_delta = delta

    def publish_version(self, version: int, weights: Vector) -> None:
        self.quantization_steps = (
            self._compute_quantization_steps(weights) if self._compression.download == "patch" else None
        )
        self._patches = {}
        self._last_weights = weights
        quantized = self.quantization_steps and codecs.quantize_weights(
            weights, self._spec.trainable_tensor_sizes, self.quantization_steps
        )
        self.versions[version] = quantized or tensors.encode_weights(weights)

    def get_weights(self, version: int) -> Vector | None:
        return tensors.view_weights(self.versions[version].data) if version in self.versions else None

    def get_patch(self, cached_version: int | None) -> tuple[WeightPatch, Blob] | None:
        """Return the patch from `cached_version` to the latest version, or `None` if that is not quantized.

        If `cached_version` is no longer stored, the patch has no base and encodes all the weights.
        """
        if self.quantization_steps is None:
            return None
        base = None if cached_version is None else self.versions.get(cached_version)
        base_digest = base.ref.digest if base else None
        latest_blob = self.latest_blob
        if base_digest not in self._patches:
            base_weights = tensors.view_weights(base.data) if base else None
            blob = codecs.create_patch(
                base_weights,
                tensors.view_weights(latest_blob.data),
                self._spec.trainable_tensor_sizes,
                self.quantization_steps,
            )
            self._patches[base_digest] = (
                WeightPatch(base_digest=base_digest, payload=blob.ref),
                Blob(blob.ref, blob.data, patched_weights=latest_blob),
            )
        return self._patches[base_digest]

    def prune_versions(self, versions_in_use: Iterable[int]) -> None:
        recent_count = 1
        if self.quantization_steps:
            recent_count = max(2, min(MAX_RECENT_VERSION_COUNT, _MAX_RECENT_BYTES // self.latest_blob.ref.size_bytes))
        next_version = self.latest_version + 1
        retained_versions = {*versions_in_use, *range(next_version - recent_count, next_version)}
        self.versions = {version: blob for version, blob in self.versions.items() if version in retained_versions}

    def _compute_quantization_steps(self, weights: Vector) -> list[float]:
        """Return the quantization step of each tensor.

        A step is close to the change that one job or one version makes, so that the rounding error is within the
        training noise.
        """
        steps = []
        delta = self._last_delta
        for index, tensor_slice in enumerate(codecs.iter_tensor_slices(self._spec.trainable_tensor_sizes)):
            tensor = weights[tensor_slice]
            changes = () if delta is None else (delta[tensor_slice], (tensor - self._last_weights[tensor_slice]) / 2)
            change_rms = max(map(codecs.compute_rms, changes), default=0.0)
            max_step = _MAX_RELATIVE_STEP * codecs.compute_rms(tensor)
            target_step = min(max_step, self._compression.coarseness * change_rms if change_rms else max_step / 2)
            target_step /= codecs.get_precision_factor(tensor.size)
            max_magnitude = float(max(tensor.max(initial=0), -tensor.min(initial=0)))
            min_step = max(1e-30, max_magnitude / codecs.MAX_QUANTIZATION_LEVEL)
            # Changing the step adds one bit per weight to each device's patch, so the previous step is reused while
            # it is within a factor of 2 of `target_step`.
            step = self.quantization_steps[index] if self.quantization_steps else None
            if step is None or (change_rms and not step / 2 < target_step < 2 * step):
                step = 2.0 ** round(math.log2(max(target_step, min_step)))
            steps.append(max(step, 2.0 ** math.ceil(math.log2(min_step))))
        return steps
