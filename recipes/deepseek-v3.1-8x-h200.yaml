extends: deepseek-v3.1-gh200.yaml
profile:
  extends: h200
  gpus: {0: {count: 8}}
  link: {peers: 450 GB/s}
serving:
  context: 128k
  parallel: 32
  cache_tokens: 512k
