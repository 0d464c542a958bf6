"""The names by which a plan asks for meta-learning."""

INNER_RATE_OPTION, INNER_STEPS_OPTION, HESSIAN_OPTION = "inner_rate", "inner_steps", "hessian"
"""Options: the trial adaptation's rate and length, and 1 to allow for its curvature."""
LEARNED_RATES_KEY = "learned_rates"
"""An attached vector: what has been learned for each weight, to be added to its rate of adaptation."""
RATES_GRADIENT_KEY = "rates_gradient"
"""A returned vector, for the weights that the plan trains."""
