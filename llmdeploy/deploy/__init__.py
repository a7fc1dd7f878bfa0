"""Deployments, which are servers that outlive the command that started them.

- `lifecycle.py` starts, replaces and destroys them, and `records.py` stores their state.
- `planning.py` plans a recipe beside whatever is already running on this machine.
- `llama_import.py` turns a llama.cpp command line into a recipe.
- `systemd.py` and `kubernetes.py` export a recipe, so that those can run it instead.
"""
