# Which way to use an 8xH100 node takes more load within the SLO?
#   tokenstorm sweep conf/capacity.yaml
serve:
  engine: vllm
  model: Qwen/Qwen2.5-72B-Instruct
  accelerator: H100
dataset:
  input_tokens: {mean: 800, std: 600, distribution: lognormal, max: 4000}
  output_tokens: {min: 50, max: 350}
load:
  rate: 4 # where each search starts
  warmup: 15s
slo:
  ttft_ms: 1000
  tpot_ms: 50
search:
  budget: 20m # for each layout
  demand: 200 # requests/s
sweep:
  search: true
  variants:
    one-of-8: {serve.gpus: 8, serve.replicas: 1}
    two-of-4: {serve.gpus: 4, serve.replicas: 2}
