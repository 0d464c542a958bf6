"""The method that trains a model for each group of similar devices."""
