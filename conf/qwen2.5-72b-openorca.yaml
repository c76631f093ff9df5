# Qwen2.5-72B on one 8xH100 node, loaded with llm-load-test's OpenOrca file.
serve:
  engine: vllm
  model: Qwen/Qwen2.5-72B-Instruct
  gpus: 8
  accelerator: H100
  args: [--max-model-len, 8192]
dataset:
  path: openorca_large_subset_011.jsonl # from openshift-psap/llm-load-test, under datasets/
  filter: {max_input_tokens: 1024, max_output_tokens: 1024}
load:
  concurrency: 128
  warmup: 30s
  duration: 5m
slo:
  preset: mlperf-llama2-70b
