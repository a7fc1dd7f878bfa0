# The experts that 8 GiB cannot hold go to the CPU. With a rule `to: host` instead, prompts are
# faster and decoding is slower.
extends: gpt-oss-20b-gh200.yaml
profile: rtx-3070
serving:
  context: 16k
  parallel: 1
  cache_tokens: ~
