"""Update validation, aggregation and the store of published model versions."""
