# For unequal cards, describe each under `gpus` and use `split: layer`.
extends: qwen3.6-27b-rtx-4090.yaml
profile:
  extends: rtx-3090
  gpus: {0: {count: 2}}
serving:
  context: 128k
  parallel: 4
  cache_tokens: 256k
