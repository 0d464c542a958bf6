"""Translates element-wise arithmetic, activations and matrix products."""

import math
from functools import partial

from coordinator.export.ir.graph_builder import BOOL, FLOAT, INT, GraphPort
from coordinator.export.ir.graph_value import (
    GraphValue,
    Operand,
    apply_elementwise,
    mask_greater_than,
    to_graph_value,
    where,
)
from coordinator.export.operators.indexing import ZeroPaddedSlices
from coordinator.export.operators.pooling import MaxPoolGradientOrigin, ReluOrigin
from coordinator.export.operators.products import ProductOrigin, matmul, scale_and_shift
from coordinator.export.operators.registry import (
    TRANSLATION_RULES,
    OperatorCall,
    UnsupportedOperatorError,
    register_rule,
)

_DIRECT_OPS = {
    op.lower(): op
    for op in (
        *("Abs", "Neg", "Sign", "Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Tanh"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    )
} | {"sgn": "Sign", "maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min"}
_ROUNDING_OPS = {"floor": "Floor", "ceil": "Ceil", "round": "Round"}
_COMPARISON_OPS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGICAL_OPS = {f"{kind}_{op.lower()}": op for kind in ("logical", "bitwise") for op in ("And", "Or", "Xor", "Not")}


@register_rule("input")
def _translate_input(call: OperatorCall, name: str) -> GraphValue:
    # Integer counters are stored in the float32 weight vector.
    port = GraphPort(name, call.shape, call.type if name in ("x", "y") else FLOAT)
    value = GraphValue.from_contiguous(call.graph, call.graph.add_input(port), port.shape, port.type)
    return value if port.type == call.type else apply_elementwise("Round", value)


@register_rule("rand", "randn")
def _translate_random(call: OperatorCall, _: object) -> GraphValue:
    element_count = math.prod(call.shape)
    name = call.graph.add_random_tensor("uniform" if call.op == "rand" else "normal", element_count)
    return GraphValue.from_contiguous(call.graph, name, (element_count,))


@register_rule(*_DIRECT_OPS)
def _translate_direct(call: OperatorCall, *operands: Operand) -> GraphValue:
    return apply_elementwise(_DIRECT_OPS[call.op], *map(call.cast_to_result_type, operands))


@register_rule(*_ROUNDING_OPS)
def _translate_round(call: OperatorCall, x: GraphValue, decimals: int = 0) -> GraphValue:
    return apply_elementwise(_ROUNDING_OPS[call.op], x * 10.0**decimals) / 10.0**decimals if x.type == FLOAT else x


@register_rule("trunc")
def _translate_trunc(call: OperatorCall, x: GraphValue) -> GraphValue:
    if x.type != FLOAT:
        return x
    return apply_elementwise("Floor", apply_elementwise("Abs", x)) * apply_elementwise("Sign", x)


@register_rule(*_COMPARISON_OPS, "ne")
def _translate_comparison(call: OperatorCall, a: GraphValue, b: Operand) -> GraphValue:
    is_float = a.type == FLOAT or (b.type == FLOAT if isinstance(b, GraphValue) else isinstance(b, float))
    operands = (to_graph_value(call.graph, operand, FLOAT if is_float else INT) for operand in (a, b))
    result = apply_elementwise(_COMPARISON_OPS.get(call.op, "Equal"), *operands, result_type=BOOL)
    return apply_elementwise("Not", result) if call.op == "ne" else result


@register_rule(*_LOGICAL_OPS)
def _translate_logical(call: OperatorCall, *operands: Operand) -> GraphValue:
    prefix = "" if call.type == BOOL else "Bitwise"
    return apply_elementwise(prefix + _LOGICAL_OPS[call.op], *map(call.cast_to_result_type, operands))


@register_rule("isnan", "isinf")
def _translate_isnan_isinf(call: OperatorCall, x: GraphValue) -> GraphValue:
    return apply_elementwise("IsNaN" if call.op == "isnan" else "IsInf", x.cast(FLOAT), result_type=BOOL)


@register_rule("add", "sub", "rsub")
def _translate_add(call: OperatorCall, a: Operand, b: Operand, alpha: Operand = 1) -> GraphValue:
    if call.type == BOOL:
        return apply_elementwise("Or", call.cast_to_result_type(a), call.cast_to_result_type(b))
    if call.op == "rsub":
        a, b = b, a
    if b == 0:
        return call.cast_to_result_type(a)
    a_origin = getattr(a, "origin", None)
    b_origin = getattr(b, "origin", None)
    if (
        call.op == "add"
        and alpha == 1
        and isinstance(a_origin, ZeroPaddedSlices)
        and isinstance(b_origin, ZeroPaddedSlices)
    ):
        return a_origin.add_if_disjoint(b_origin) or call.cast_to_result_type(a) + call.cast_to_result_type(b)
    if call.op == "add" and alpha == 1 and isinstance(a_origin, ProductOrigin) and call.type == FLOAT:
        return scale_and_shift(a_origin.x, a_origin.scale, call.cast_to_result_type(b))
    return apply_elementwise(
        "Add" if call.op == "add" else "Sub", call.cast_to_result_type(a), call.cast_to_result_type(b) * alpha
    )


@register_rule("mul")
def _translate_mul(call: OperatorCall, a: GraphValue, b: Operand) -> GraphValue:
    if call.type == FLOAT and isinstance(b, GraphValue):
        return ProductOrigin.multiply(call.cast_to_result_type(a), call.cast_to_result_type(b))
    if b == 1:
        return a
    op = "And" if call.type == BOOL else "Mul"
    return apply_elementwise(op, call.cast_to_result_type(a), call.cast_to_result_type(b))


@register_rule("div")
def _translate_div(call: OperatorCall, a: GraphValue, b: Operand, rounding_mode: str | None = None) -> GraphValue:
    a = call.cast_to_result_type(a)
    b = call.cast_to_result_type(b)
    if rounding_mode == "floor":
        return apply_elementwise("Floor", a / b) if call.type == FLOAT else (a - apply_elementwise("Mod", a, b)) / b
    return _translate_trunc(call, a / b) if rounding_mode else a / b


TRANSLATION_RULES["floor_divide"] = partial(_translate_div, rounding_mode="floor")


@register_rule("remainder", "fmod")
def _translate_remainder(call: OperatorCall, a: GraphValue, b: Operand) -> GraphValue:
    rounding_mode = "floor" if call.op == "remainder" else "trunc"
    return call.cast_to_result_type(a) - _translate_div(call, a, b, rounding_mode) * call.cast_to_result_type(b)


@register_rule("pow")
def _translate_pow(call: OperatorCall, base: Operand, exponent: Operand) -> GraphValue:
    base = call.cast_to_result_type(base)
    if isinstance(exponent, GraphValue) or exponent not in (1, 2, 3):
        return apply_elementwise("Pow", base, call.cast_to_result_type(exponent))
    return base if exponent == 1 else base * _translate_pow(call, base, exponent - 1)


@register_rule("rsqrt")
def _translate_rsqrt(call: OperatorCall, x: GraphValue) -> GraphValue:
    return apply_elementwise("Reciprocal", apply_elementwise("Sqrt", call.cast_to_result_type(x)))


@register_rule("log1p")
def _translate_log1p(call: OperatorCall, x: GraphValue) -> GraphValue:
    return apply_elementwise("Log", call.cast_to_result_type(x) + 1)


@register_rule("expm1")
def _translate_expm1(call: OperatorCall, x: GraphValue) -> GraphValue:
    return apply_elementwise("Exp", call.cast_to_result_type(x)) - 1


@register_rule("log2", "log10")
def _translate_log(call: OperatorCall, x: GraphValue) -> GraphValue:
    return apply_elementwise("Log", call.cast_to_result_type(x)) / math.log(int(call.op.removeprefix("log")))


@register_rule("clamp")
def _translate_clamp(
    call: OperatorCall, x: GraphValue, low: Operand | None = None, high: Operand | None = None
) -> GraphValue:
    x = call.cast_to_result_type(x)
    if low is not None:
        x = apply_elementwise("Max", x, call.cast_to_result_type(low))
    return x if high is None else apply_elementwise("Min", x, call.cast_to_result_type(high))


@register_rule("where")
def _translate_where(call: OperatorCall, condition: GraphValue, if_true: Operand, if_false: Operand) -> GraphValue:
    return where(condition.cast(BOOL), call.cast_to_result_type(if_true), call.cast_to_result_type(if_false))


@register_rule("masked_fill")
def _translate_masked_fill(call: OperatorCall, x: GraphValue, mask: GraphValue, fill: Operand) -> GraphValue:
    return _translate_where(call, mask, fill, x)


@register_rule("relu")
def _translate_relu(call: OperatorCall, x: GraphValue) -> GraphValue:
    return ReluOrigin.apply_relu(x) if x.type == FLOAT else apply_elementwise("Max", x, 0)


@register_rule("threshold_backward")
def _translate_relu_backward(call: OperatorCall, grad: GraphValue, x: GraphValue, threshold: float) -> GraphValue:
    if threshold == 0 and isinstance(grad.origin, MaxPoolGradientOrigin):
        return grad.origin.fuse_relu_backward(x) or grad * mask_greater_than(x, threshold)
    return grad * mask_greater_than(x, threshold)


@register_rule("leaky_relu")
def _translate_leaky_relu(call: OperatorCall, x: GraphValue, slope: float = 0.01) -> GraphValue:
    return apply_elementwise("LeakyRelu", x, alpha=float(slope))


@register_rule("leaky_relu_backward")
def _translate_leaky_relu_backward(
    call: OperatorCall, grad: GraphValue, x: GraphValue, slope: float, _: bool
) -> GraphValue:
    return grad * (mask_greater_than(x, 0) * (1 - slope) + slope)


@register_rule("hardtanh")
def _translate_hardtanh(call: OperatorCall, x: GraphValue, low: float = -1, high: float = 1) -> GraphValue:
    return apply_elementwise("Clip", x, low, high)


@register_rule("hardtanh_backward")
def _translate_hardtanh_backward(
    call: OperatorCall, grad: GraphValue, x: GraphValue, low: float, high: float
) -> GraphValue:
    is_in_range = apply_elementwise(
        "And",
        apply_elementwise("Greater", x, low, result_type=BOOL),
        apply_elementwise("Less", x, high, result_type=BOOL),
    )
    return grad * is_in_range.cast(FLOAT)


@register_rule("elu")
def _translate_elu(
    call: OperatorCall, x: GraphValue, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> GraphValue:
    return apply_elementwise("Elu", x * input_scale, alpha=float(alpha * input_scale)) * (scale / input_scale)


@register_rule("gelu")
def _translate_gelu(call: OperatorCall, x: GraphValue, approximate: str = "none") -> GraphValue:
    if approximate == "tanh":
        return x * 0.5 * (apply_elementwise("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply_elementwise("Erf", x * math.sqrt(0.5)) + 1)


@register_rule("sigmoid")
def _translate_sigmoid(call: OperatorCall, x: GraphValue) -> GraphValue:
    if call.graph.is_portable:
        return apply_elementwise("Sigmoid", call.cast_to_result_type(x))
    # onnxruntime's Sigmoid is a rational approximation with no correct digits near 0, where a loss takes its logarithm.
    negated = apply_elementwise("Neg", call.cast_to_result_type(x))
    return apply_elementwise("Reciprocal", apply_elementwise("Exp", negated) + 1)


@register_rule("sigmoid_backward")
def _translate_sigmoid_backward(call: OperatorCall, grad: GraphValue, y: GraphValue) -> GraphValue:
    return grad * (y - y * y)


@register_rule("tanh_backward")
def _translate_tanh_backward(call: OperatorCall, grad: GraphValue, y: GraphValue) -> GraphValue:
    return grad * (1 - y * y)


@register_rule("mm", "bmm")
def _translate_matmul(call: OperatorCall, left: GraphValue, right: GraphValue) -> GraphValue:
    if call.type != FLOAT:
        raise UnsupportedOperatorError("a product of integer matrices")
    return matmul(left, right)


@register_rule("addmm", "baddbmm")
def _translate_addmm(
    call: OperatorCall, bias: GraphValue, left: GraphValue, right: GraphValue, beta: float = 1, alpha: float = 1
) -> GraphValue:
    return matmul(left * alpha, right, bias * beta if beta else None)
