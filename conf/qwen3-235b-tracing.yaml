# Qwen3-235B on 8xH100, with what has crashed servers: tracing, hang-ups and two choices.
# Needs the [otel] extra, and a collector that both the driver and the server can reach.
serve:
  engine: vllm
  model: Qwen/Qwen3-235B-A22B-FP8
  gpus: 8
  accelerator: H100
  args:
    - --enable-expert-parallel
    - --max-model-len=16384
    - --reasoning-parser=qwen3
    - --otlp-traces-endpoint=${telemetry.otlp_endpoint}
  start_timeout: 1h
target:
  n: 2
  extra_body: {temperature: 0.7} # vLLM refuses several choices at temperature 0
dataset:
  input_tokens: {mean: 1000, std: 300}
  output_tokens: 500
load:
  rate: 4
  warmup: 30s
  duration: 10m
  cancel: {fraction: 0.1, after: 2s}
telemetry:
  otlp_endpoint: grpc://localhost:4317
  trace_share: 0.1
