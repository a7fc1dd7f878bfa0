"""Model files: GGUF and safetensors headers and data, the hub, quantizing."""
