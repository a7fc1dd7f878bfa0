# A small chat model that runs anywhere. The first start downloads 690 MiB and quantizes it.
model:
  source: hf://HuggingFaceTB/SmolLM2-360M-Instruct
quantization:
  weights: Q8_0
serving:
  context: 8k
  cache_tokens: 16k
