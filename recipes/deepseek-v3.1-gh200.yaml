# The planner fills the GPU with experts, and the GPU reads the rest from Grace's memory.
model:
  source: hf://unsloth/DeepSeek-V3.1-Terminus-GGUF
quantization:
  weights: Q4_K_M
profile: gh200-144g
serving:
  context: 32k
  parallel: 4
  cache_tokens: 64k
  sampling: {temperature: 0.6}
