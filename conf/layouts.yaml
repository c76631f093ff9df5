# Which layout of two 8xH100 nodes gives the most tokens a GPU, at what speed a user?
#   tokenstorm sweep conf/layouts.yaml
serve:
  engine: vllm
  model: Qwen/Qwen3-235B-A22B-FP8
  accelerator: H100
  args: [--enable-expert-parallel]
  start_timeout: 2h # each node fetches and loads 240 GB, so download the weights first
dataset:
  input_tokens: 4096
  output_tokens: 512
load:
  warmup: 60s
  duration: 3m
slo:
  ttft_ms: 3000
  tpot_ms: 50
telemetry:
  price_per_gpu_hour: 2.5
sweep:
  grid:
    load.concurrency: [16, 64, 256]
  variants:
    two-replicas: {serve.gpus: 8, serve.replicas: 2, serve.router.policy: round_robin}
    one-on-two-nodes: {serve.gpus: 16, serve.nodes: 2, serve.args: [--enable-expert-parallel, -pp, 2]}
    prefill-and-decode: {serve.prefill.gpus: 8, serve.decode.gpus: 8}
