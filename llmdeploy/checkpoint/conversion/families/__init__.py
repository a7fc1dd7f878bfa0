"""The conversion of each family of models."""
