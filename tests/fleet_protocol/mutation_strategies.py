"""Hypothesis strategies that mutate valid input, because a parser rejects purely random input immediately."""

import json

from hypothesis import strategies as st

BOUNDARY_NUMBERS = [0, 1, -1, 1023, 1024, 2**31, 2**31 + 1, 2**48 - 1, 2**63, 2**64, 10**400, 1e308, -1e308, 5e-324]
MALFORMED_STRINGS = ["", "\0", "\ud800", "x" * 20_000, "mqtts://[", "mqtts://h:99999", "mqtt://\u2100", "9" * 5000]

arbitrary_json_values = st.recursive(
    st.sampled_from([None, True, float("nan"), float("inf"), *BOUNDARY_NUMBERS, *MALFORMED_STRINGS, [0] * 5000])
    | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)
_NESTING_PLACEHOLDER = "deep nesting placeholder"


def _iter_locations(value):
    """Yield (container, key) for every value nested in `value`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _iter_locations(value[key])


@st.composite
def mutate_json(draw, text):
    """Return `text` with a few values replaced, removed, repeated or deeply nested."""
    root = [json.loads(text)]
    mutations = ["replace", "replace", "replace", "remove", "nest", "repeat"]
    for container, key in draw(st.lists(st.sampled_from(list(_iter_locations(root))), min_size=1, max_size=3)):
        mutation = draw(st.sampled_from(mutations))
        if mutation == "repeat":
            mutations = mutations[:-1]  # Nested repetition would exhaust memory.
        if isinstance(container, dict) and (mutation == "remove" or key not in container):
            container.pop(key, None)
        elif mutation == "repeat":
            container[key] = [container[key]] * 70
        else:
            container[key] = _NESTING_PLACEHOLDER if mutation == "nest" else draw(arbitrary_json_values)
    return json.dumps(root[0]).replace(f'"{_NESTING_PLACEHOLDER}"', "[" * 5000 + "]" * 5000).encode()


@st.composite
def mutate_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 1, 4, 8, len(data)]))
        data[start:end] = draw(st.binary(max_size=8) | st.just(b"\xff" * min(8, end - start)))
    return bytes(data)


def mutate_safetensors(data):
    """Return a strategy that mutates either the bytes or the header values of the safetensors file `data`."""
    data = bytes(data)
    end = 8 + int.from_bytes(data[:8], "little")
    headers = mutate_json(data[8:end]).map(lambda text: len(text).to_bytes(8, "little") + text + data[end:])
    return headers | mutate_bytes(data)
