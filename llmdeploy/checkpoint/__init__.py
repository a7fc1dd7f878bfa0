"""Finds a model's files, on this machine or on the Hugging Face hub, and reads them.

`source.py` is the way in. It turns a recipe's `model.source` into a `Source`, whose `Header` has
the metadata and the tensors' shapes, from GGUF or safetensors. `tensor_data.py` reads the weights.
"""
