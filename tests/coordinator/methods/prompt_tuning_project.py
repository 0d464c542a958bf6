"""A small project for fedpr: prompts on a transformer that was pre-trained on a third of the digits."""

import shutil
from functools import cache


@cache
def _create_template(digits_template):
    from scripts.benchmarks.simulated.prompted_model import use_prompted_model  # It imports torch.

    directory = shutil.copytree(digits_template, digits_template.parent / "prompted-template")
    use_prompted_model(directory, step_count=200)
    return directory


def create_prompt_tuning_project(digits_template, project_directory):
    """Copy the project, whose `train.npz` holds the two thirds of the digits not used for pre-training."""
    return shutil.copytree(_create_template(digits_template), project_directory)
