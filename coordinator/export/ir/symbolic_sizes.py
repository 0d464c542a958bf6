"""Represents sizes that depend on the batch size as plain integers.

The large prime `SYMBOLIC_BATCH_SIZE` stands for the batch size. Sums, products and comparisons of sizes then need no
symbolic algebra, and the digits of a result in that base are the coefficients of its polynomial in the batch size.
"""

SYMBOLIC_BATCH_SIZE = 2**127 - 1
Shape = tuple[int, ...]


def is_batch_dependent(size: int) -> bool:
    return abs(size) > SYMBOLIC_BATCH_SIZE // 2


def get_polynomial_coefficients(size: int) -> tuple[int, ...]:
    """Return the coefficients of `size`, constant term first: `3 * SYMBOLIC_BATCH_SIZE - 1` gives `(-1, 3)`."""
    quotient, digit = divmod(size + SYMBOLIC_BATCH_SIZE // 2, SYMBOLIC_BATCH_SIZE)
    return (digit - SYMBOLIC_BATCH_SIZE // 2, *(get_polynomial_coefficients(quotient) if quotient else ()))


def evaluate_size(size: int, batch_size: int) -> int:
    return sum(factor * batch_size**power for power, factor in enumerate(get_polynomial_coefficients(size)))
