model:
  source: hf://ggml-org/gpt-oss-20b-GGUF
profile: gh200-144g
serving:
  context: 128k
  parallel: 32
  cache_tokens: 2m
  sampling: {temperature: 1, min_p: 0}
