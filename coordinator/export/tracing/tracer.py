"""Records the ATen calls of the forward and backward pass as a `TracedProgram`.

An in-place write becomes a new value. A write to a view is propagated to its base tensor, and other views of that
tensor are recomputed when they are next read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from coordinator.export.ir.graph_builder import BOOL, FLOAT, INT, NUMPY_TYPES
from coordinator.export.ir.program import ResultRef, TracedProgram, TracedStep, make_export_error
from coordinator.export.operators.indexing import VIEW_OPS
from coordinator.export.operators.translator import TRANSLATION_RULES
from coordinator.export.tracing.decompositions import (
    PRE_AUTOGRAD_DECOMPOSITIONS,
    decompose_batch_norm,
    get_decomposition,
)
from model_runtime.torch_backend.determinism import RANDOM_OP_DECOMPOSITIONS, EagerDispatchMode, disable_fused_kernels
from model_runtime.torch_backend.model_loader import UserModel

# These arguments describe a result's storage. Its type is recorded from the result itself.
_TENSOR_OPTION_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_IGNORED_KEYWORDS = {
    "dtype",
    "device",
    "layout",
    "memory_format",
    "pin_memory",
    "non_blocking",
    "generator",
    "implicit",
}
_RESHAPE_OPS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_CHECK_OPS = {"is_same_size", "_assert_async", "_assert_tensor_metadata"}
_DATA_DEPENDENT_OPS = {"nonzero", "masked_select", "_unique2", "unique_dim", "bincount", "_pack_padded_sequence"}


@dataclass
class _TensorBinding:
    """Binds a tensor to the step result that is its current value."""

    ref: ResultRef
    parent: _TensorBinding | None = None
    view: TracedStep | None = None
    """The call that makes this view from its parent."""
    write_count: int = 0
    """The number of writes to the underlying memory that `ref` reflects."""

    @property
    def root(self) -> _TensorBinding:
        return self.parent.root if self.parent else self


class AtenTracer(EagerDispatchMode):
    def __init__(self, user_model: UserModel) -> None:
        super().__init__()
        self.program = TracedProgram()
        self._user_model = user_model
        self._binding_by_identity: dict[tuple[Any, ...], _TensorBinding] = {}
        self._binding_by_memory: dict[tuple[Any, ...], _TensorBinding] = {}
        self._retained_objects: list[Any] = []  # These references prevent the reuse of addresses and ids.
        self._location_by_sequence_number: dict[int, str] = {}

    def add_input(self, name: str, tensor: Tensor) -> None:
        self._bind_tensor(tensor, _TensorBinding(self._append_step(self._make_step("input", (name,), {}, [tensor]))))

    def add_output(self, name: str, tensor: Tensor) -> None:
        self.program.outputs[name] = self.get_ref(tensor)

    def get_ref(self, tensor: Tensor) -> ResultRef:
        return self._get_current_ref(self._get_binding(tensor))

    @contextmanager
    def trace_calls(self) -> Iterator[None]:
        interceptor = _FunctionInterceptor(lambda tensor, op: self._require_constant([self.get_ref(tensor)], op))
        torch.distributions.Distribution.set_default_validate_args(False)  # Its checks branch on the data.
        # With view tracking, autograd replays the calls that made a view instead of calling `as_strided`.
        with disable_fused_kernels(), torch.autograd.grad_mode._force_original_view_tracking(True), interceptor, self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = func.overloadpacket.__name__
        if op in RANDOM_OP_DECOMPOSITIONS:
            return self._trace_function(RANDOM_OP_DECOMPOSITIONS[op], *args, **kwargs)
        if op == "native_batch_norm" and args[5]:  # Training mutates buffers that the schema marks read-only.
            return self._trace_function(decompose_batch_norm, self._user_model.get_current_layer(), *args)
        if torch.Tag.inplace_view in func.tags:
            return self._record_call(op.removesuffix("_"), func, args, kwargs)
        if op in ("index", "index_put") and _selects_by_mask(op, args):
            return self._trace_function(_index_by_position, func, *args)
        if func._schema.is_mutable:
            return self._trace_mutation(op, args, kwargs)
        if op not in TRANSLATION_RULES and (decomposition := get_decomposition(func)):
            result = self._trace_function(decomposition, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._record_call(op, func, args, kwargs)

    def _trace_function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _trace_mutation(self, op: str, args: Any, kwargs: Any) -> Tensor:
        target: Tensor = kwargs.pop("out") if "out" in kwargs else args[0]
        functional_op = getattr(
            torch.ops.aten, op.replace("__i", "__") if op.endswith("__") else op.removesuffix("_"), None
        )
        if functional_op is None or any(
            getattr(functional_op, name)._schema.is_mutable for name in functional_op.overloads()[:1]
        ):
            raise make_export_error(
                self._get_source_location(),
                f"changes a tensor in place with {op}, which Covey cannot translate.",
                hint="Avoid it.",
            )
        result = self._trace_function(lambda: functional_op(*args, **kwargs).to(target.dtype))
        self._record_write(self._get_binding(target), self.get_ref(result))
        return target.copy_(result)

    def _record_call(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        source = self._get_binding(args[0]) if func.is_view or torch.Tag.inplace_view in func.tags else None
        step_args = self._convert_argument(args)
        step_kwargs = {
            key: self._convert_argument(value) for key, value in kwargs.items() if key not in _IGNORED_KEYWORDS
        }
        # A decomposition may return other strides than torch's kernel. The program has no strides, so a copy suffices.
        result = args[0].reshape(args[1]) if func in _RESHAPE_OPS else func(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [result]
        step = self._make_step(op, step_args, step_kwargs, results)
        returns_tensors = any(isinstance(item, Tensor) for item in results)
        if op in _DATA_DEPENDENT_OPS or not (
            returns_tensors or op in _CHECK_OPS or _is_in_cumulative_batch_norm(self._user_model)
        ):
            self._require_constant(step.get_input_refs(), op)
        if not returns_tensors:
            return result
        if torch.Tag.nondeterministic_seeded not in func.tags and self._are_constant(step.get_input_refs()):
            step = replace(
                step, constant_results=tuple(convert_to_array(item, copy=op not in VIEW_OPS) for item in results)
            )
        index = self._append_step(step).step_index
        for result_index, item in enumerate(results):
            if isinstance(item, Tensor):
                self._bind_tensor(
                    item,
                    _TensorBinding(
                        ResultRef(index, result_index), source, step, source.root.write_count if source else 0
                    ),
                )
        return result

    def _are_constant(self, refs: list[ResultRef]) -> bool:
        return all(self.program.steps[ref.step_index].constant_results for ref in refs)

    def _require_constant(self, refs: list[ResultRef], op: str) -> None:
        if not self._are_constant(refs):
            raise make_export_error(
                self._get_source_location(),
                f"has control flow or a tensor size that depends on the data ({op}), as with `if tensor`, `.item()`, "
                "`tensor[mask]` and packed sequences.",
                hint="Use torch.where, or multiply by a mask.",
            )

    def _convert_argument(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self.get_ref(arg)
        if isinstance(arg, tuple | list):
            return tuple(map(self._convert_argument, arg))
        return None if isinstance(arg, _TENSOR_OPTION_TYPES) else arg

    def _make_step(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Any]) -> TracedStep:
        location = self._get_source_location()
        tensors = [item if isinstance(item, Tensor) else None for item in results]
        if any(item is not None and (item.is_complex() or item.layout != torch.strided) for item in tensors):
            raise make_export_error(
                location, f"makes a complex or sparse tensor ({op}).", hint="Use dense real tensors, with sparse=False."
            )
        shapes = tuple(None if item is None else tuple(item.shape) for item in tensors)
        types = tuple(None if item is None else _get_element_type(item) for item in tensors)
        return TracedStep(op, args, kwargs, shapes, types, location)

    def _get_source_location(self) -> str:
        """Return the location of the current call or, in the backward pass, of the call that it differentiates."""
        node = torch._C._current_autograd_node()
        if node is not None:
            return self._location_by_sequence_number.get(node._sequence_nr(), "the backward pass")
        location = self._user_model.get_current_source_location()
        self._location_by_sequence_number.setdefault(torch.autograd._get_sequence_nr() - 1, location)
        return location

    def _append_step(self, step: TracedStep) -> ResultRef:
        self.program.steps.append(step)
        return ResultRef(len(self.program.steps) - 1)

    def _bind_tensor(self, tensor: Tensor, binding: _TensorBinding) -> None:
        self._retained_objects.append((tensor, tensor.untyped_storage()))
        memory_key = _get_memory_key(tensor)
        self._binding_by_identity[id(tensor), memory_key] = self._binding_by_memory[memory_key] = binding

    def _get_binding(self, tensor: Tensor) -> _TensorBinding:
        # Autograd returns saved tensors as new objects that share the same memory.
        memory_key = _get_memory_key(tensor)
        binding = self._binding_by_identity.get((id(tensor), memory_key)) or self._binding_by_memory.get(memory_key)
        if binding is None:
            step = replace(
                self._make_step("constant", (), {}, [tensor]), constant_results=(convert_to_array(tensor, copy=True),)
            )
            binding = _TensorBinding(self._append_step(step))
            self._bind_tensor(tensor, binding)
        return binding

    def _get_current_ref(self, binding: _TensorBinding) -> ResultRef:
        if binding.parent and binding.view and binding.write_count != binding.root.write_count:
            args = (self._get_current_ref(binding.parent), *binding.view.args[1:])
            binding.ref = self._append_step(replace(binding.view, args=args, constant_results=None))
            binding.write_count = binding.root.write_count
        return binding.ref

    def _record_write(self, binding: _TensorBinding, ref: ResultRef) -> None:
        if binding.parent and binding.view:
            parent_ref = self._get_current_ref(binding.parent)
            parent_step = self.program.steps[parent_ref.step_index]
            args = (parent_ref, ref, binding.view.op, *binding.view.args[1:])
            shapes = (parent_step.shapes[parent_ref.result_index],)
            types = (parent_step.types[parent_ref.result_index],)
            self._record_write(
                binding.parent,
                self._append_step(TracedStep("write_back", args, {}, shapes, types, self._get_source_location())),
            )
        else:
            binding.write_count += 1
        binding.ref = ref
        binding.write_count = binding.root.write_count


class _FunctionInterceptor(torch.overrides.TorchFunctionMode):
    """Intercepts functions that export data from torch, or that decompose into data-dependent checks."""

    def __init__(self, require_constant: Callable[[Tensor, str], None]) -> None:
        super().__init__()
        self._require_constant = require_constant

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            self._require_constant(args[0], func.__name__)
        return PRE_AUTOGRAD_DECOMPOSITIONS.get(func, func)(*args, **(kwargs or {}))


def _selects_by_mask(op: str, args: Any) -> bool:
    has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
    return has_mask and not (op == "index_put" and args[2].numel() == 1 and sum(i is not None for i in args[1]) == 1)


def _index_by_position(func: Any, x: Tensor, indices: list[Tensor | None], *other_args: Any) -> Any:
    """Index by the positions of a constant mask. For any other mask, the tracer rejects `nonzero`."""
    parts = (
        index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index] for index in indices
    )
    return func(x, [index for part in parts for index in part], *other_args)


def _is_in_cumulative_batch_norm(user_model: UserModel) -> bool:
    """Return whether the current layer may read its counter in Python. `decompose_batch_norm` traces that read."""
    layer = user_model.get_current_layer()
    return isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.momentum is None


def _get_memory_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _get_element_type(tensor: Tensor) -> int:
    return FLOAT if tensor.is_floating_point() else BOOL if tensor.dtype == torch.bool else INT


def convert_to_array(tensor: Tensor, *, copy: bool) -> Any:
    return tensor.detach().numpy().astype(NUMPY_TYPES[_get_element_type(tensor)], copy=copy)
