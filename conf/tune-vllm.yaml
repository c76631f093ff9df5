# Which flags give vLLM the most goodput for each GPU of one 8xH100 node? Download the weights first.
#   tokenstorm sweep conf/tune-vllm.yaml
serve:
  engine: vllm
  model: Qwen/Qwen3-32B
  accelerator: H100
  gpus: 8
  flags: # the starting point; the GPUs that data parallelism leaves go to tensor parallelism
    max-model-len: 8192
    data-parallel-size: 2
    max-num-seqs: 256
    max-num-batched-tokens: 8192
    gpu-memory-utilization: 0.9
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
      data-parallel-size: [1, 2, 4, 8]
      max-num-seqs: [32, 64, 128, 256, 512]
      max-num-batched-tokens: [1024, 2048, 4096, 8192, 16384]
      gpu-memory-utilization: [0.85, 0.9, 0.95]
