model:
  source: hf://bartowski/Meta-Llama-3-8B-Instruct-GGUF
quantization:
  weights: Q4_K_M
profile: rx-9060-xt
serving:
  context: 8k
