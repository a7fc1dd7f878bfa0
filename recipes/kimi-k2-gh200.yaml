extends: deepseek-v3.1-gh200.yaml
model:
  source: hf://unsloth/Kimi-K2-Thinking-GGUF
quantization:
  weights: Q3_K_M
serving:
  sampling: {temperature: 1}
