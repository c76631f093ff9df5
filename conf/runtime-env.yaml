# For clusters whose nodes have only Ray:
#   ray job submit --working-dir . --runtime-env conf/runtime-env.yaml -- python -m orchestrator ...
# The code travels as the working directory. Ray is left out, since it must be the cluster's own.
pip:
  - aiohappyeyeballs>=2.5
  - aiohttp>=3.12,<4
  - chardet>=7.8,<8
  - cloudpickle>=3
  - httptools>=0.6
  - huggingface-hub>=0.25
  - jinja2>=3.1
  - jsonschema-rs>=0.68
  - msgspec>=0.19
  - numpy>=1.26
  - nvidia-ml-py>=12
  - omegaconf>=2.4
  - pandas>=2.2
  - pillow>=10.2
  - plotly>=6
  - prometheus-client>=0.20
  - psutil>=5.9
  - pyarrow>=16
  - python-dateutil>=2.8
  - pyyaml>=6
  - rich>=13
  - scikit-learn>=1.4
  - scipy>=1.11
  - tqdm>=4.66
  - transformers>=4.45
  - uvloop>=0.19
  - yarl>=1.18
  # For tokenizer.mode=mistral:
  # - mistral-common>=1.8
  # For telemetry.otlp_endpoint:
  # - opentelemetry-exporter-otlp>=1.27
  # - opentelemetry-sdk>=1.27
