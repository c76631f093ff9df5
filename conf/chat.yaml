# A steady chat load on a server that is already running.
#   tokenstorm run conf/chat.yaml target.url=http://my-server:8000
target:
  url: http://localhost:8000 # add `model` if the server lists several
dataset:
  input_tokens: {mean: 800, std: 600, distribution: lognormal, max: 4000}
  output_tokens: {min: 50, max: 350}
load:
  rate: 5 # requests a second, with Poisson arrivals
  warmup: 10s
  duration: 2m
slo:
  ttft_ms: 1000
  tpot_ms: 50
