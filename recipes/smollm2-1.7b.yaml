extends: smollm2.yaml
model:
  source: hf://HuggingFaceTB/SmolLM2-1.7B-Instruct
quantization:
  weights: Q4_0
serving:
  cache_tokens: 8k
