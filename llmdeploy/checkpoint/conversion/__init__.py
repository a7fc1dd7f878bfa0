"""Presents a Hugging Face checkpoint as the GGUF model that llama.cpp's converter makes of it.

`checkpoint.py` is the way in. Each file of `families/` declares conversions, in the terms of
`declaration.py`, and `registry.py` lists them.
"""
