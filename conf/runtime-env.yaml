# For clusters whose nodes have only Ray:
#   ray job submit --working-dir . --runtime-env conf/runtime-env.yaml -- python -m orchestrator ...
# The code travels as the working directory. Ray is left out, since it must be the cluster's own.
pip:
  - aiohttp>=3.12,<4
  - httptools>=0.6
  - jinja2>=3.1
  - msgspec>=0.19
  - numpy>=1.26
  - nvidia-ml-py>=12
  - omegaconf>=2.4
  - pandas>=2.1
  - plotly>=6
  - prometheus-client>=0.17
  - pyarrow>=16
  - pyyaml>=6
  - tqdm>=4.66
  - transformers>=4.45
  - uvloop>=0.19
  - yarl>=1.17
  # For tokenizer.mode=mistral:
  # - mistral-common>=1.8
  # For telemetry.otlp_endpoint:
  # - opentelemetry-exporter-otlp>=1.27
  # - opentelemetry-sdk>=1.27
