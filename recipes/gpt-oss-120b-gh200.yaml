extends: gpt-oss-20b-gh200.yaml
model:
  source: hf://ggml-org/gpt-oss-120b-GGUF
serving:
  cache_tokens: 1m
