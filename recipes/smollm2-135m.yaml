extends: smollm2.yaml
model:
  source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
