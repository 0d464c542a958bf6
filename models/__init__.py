"""The built-in tasks, installed as `covey_tasks`. Each subdirectory is an ordinary Covey project."""
