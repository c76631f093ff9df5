# Two tenants on one endpoint, through a ramp, a plateau and a spike.
target:
  url: http://localhost:8000
dataset:
  mix:
    support: # conversations that open with one of four system prompts
      weight: 3
      turns: 4
      input_tokens: 700
      prefix_tokens: 600
      prefixes: 4
      output_tokens: {mean: 120, std: 40}
    summaries:
      weight: 1
      # model: my-lora
      kind: sonnet
      input_tokens: {min: 2000, max: 6000}
      output_tokens: 200
load:
  think_time: 3s
  stages:
    - {rate: 10, duration: 1m, ramp: true}
    - {rate: 10, duration: 2m}
    - {rate: 40, duration: 10s}
    - {rate: 10, duration: 1m}
