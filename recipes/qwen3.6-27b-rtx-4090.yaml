model:
  source: hf://unsloth/Qwen3.6-27B-GGUF
quantization:
  weights: Q4_K_M
profile: rtx-4090
serving:
  context: 64k
  parallel: 2
