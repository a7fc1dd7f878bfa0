"""Each architecture as data: its blocks, and what each block needs. Imports no JAX.

- `models/` has one file for each model family, which reads a GGUF header into blocks.
- `blocks/` has one file for each kind of block. Its forward pass is in `llmdeploy.layers`.
- `registry.py` lists the families.
"""
