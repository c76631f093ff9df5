# Which flags give SGLang the most goodput for each GPU of one 8xH100 node? Download the weights first.
#   tokenstorm sweep conf/tune-sglang.yaml
serve:
  engine: sglang
  model: Qwen/Qwen3-32B
  accelerator: H100
  gpus: 8
  flags: # the starting point; the GPUs that data parallelism leaves go to tensor parallelism
    context-length: 8192
    dp-size: 2
    max-running-requests: 256
    chunked-prefill-size: 8192
    mem-fraction-static: 0.85
    enable-mixed-chunk: false
dataset: # or your own traffic, as dataset.path
  input_tokens: {mean: 2000, std: 600, max: 6000}
  output_tokens: {mean: 300, std: 100, max: 1000}
load:
  rate: 20 # where the first search begins
slo:
  ttft_ms: 2000
  tpot_ms: 40
sweep:
  budget: 6h
  search: true
  grid:
    serve.flags:
      dp-size: [1, 2, 4, 8]
      max-running-requests: [32, 64, 128, 256, 512]
      chunked-prefill-size: [1024, 2048, 4096, 8192, 16384]
      mem-fraction-static: [0.8, 0.85, 0.9]
      enable-mixed-chunk: [false, true]
