"""The Plan, which is all that the runner is told, and its saved form. Imports no JAX.

The folder is not called `plan` because `llmdeploy.plan` is a function of the Python API.
"""
