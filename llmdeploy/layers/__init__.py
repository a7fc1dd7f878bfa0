"""The forward pass of each block in `llmdeploy.arch.blocks`, in a file of the same name.

Start with `attention.py` or `mlp.py`. `scope.py` holds all that a forward pass is given.
"""
