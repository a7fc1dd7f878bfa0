"""The `llmdeploy` command: its arguments, and how it shows results. It starts in `main.py`.

A command imports what only it needs inside its function, so that `plan` and `status` start quickly
and never load JAX. A command's docstring is its `--help` text.
"""
