# Mistral-Nemo under prompts that are nearly all one shared prefix. Needs the [mistral] extra.
serve:
  engine: vllm
  model: mistralai/Mistral-Nemo-Instruct-2407
  gpus: 1
  args: [--tokenizer-mode, mistral, --config-format, mistral, --load-format, mistral, --max-model-len, 8192]
tokenizer:
  mode: mistral
dataset:
  kind: sonnet
  input_tokens: 3864
  prefix_tokens: 3764
  output_tokens: 200
load:
  rate: 16
  requests: 256
