"""Estimates the times of onnxruntime's kernels, in nanoseconds on one x86 core. Only their ratios matter.

They are constants, and not measured during the export, so that the same model always gives the same graph.
"""


def estimate_elementwise_ns(element_count: float) -> float:
    return 0.08 * element_count


def estimate_transpose_ns(element_count: float) -> float:
    return 1.0 * element_count


def estimate_gather_ns(row_count: float, row_length: int) -> float:
    return row_count * max(2.7, 0.12 * row_length)


def estimate_matmul_ns(row_count: int, inner_size: int, column_count: int) -> float:
    """Return the time of a matrix product. For thin matrices, packing the right operand and writing output dominate."""
    memory_ns = estimate_elementwise_ns((row_count + inner_size) * column_count)
    return 0.009 * row_count * inner_size * column_count + memory_ns


def estimate_transposed_matmul_ns(left_row_count: int, right_row_count: int, row_length: int) -> float:
    """Return the time of `left @ right.T`, as in a weight gradient. With few rows, the vector unit is underused."""
    return max(estimate_matmul_ns(left_row_count, right_row_count, row_length), 2.5 * row_length)
