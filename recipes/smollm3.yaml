# A 3B model that reasons and calls tools. The first start downloads 5.7 GiB and quantizes it.
model:
  source: hf://HuggingFaceTB/SmolLM3-3B
quantization:
  weights: Q4_K_M
serving:
  sampling: {temperature: 0.6, top_p: 0.95, min_p: 0}
