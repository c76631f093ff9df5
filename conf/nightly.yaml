# A sweep for each night, to compare with the nights before. docs/manual/gate.md has the cron line.
target:
  url: http://localhost:8000
dataset:
  input_tokens: 1000
  output_tokens: 200
load:
  warmup: 20s
  duration: 3m
sweep:
  grid:
    load.concurrency: [8, 32, 128]
output:
  dir: /srv/nightly/{night} # the same from noon to noon, so that a retry resumes
  labels: {release: "${oc.env:RELEASE,unknown}"}
