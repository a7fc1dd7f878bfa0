"""Makes GGUF files, by converting safetensors or by quantizing. `convert.py` is the way in."""
