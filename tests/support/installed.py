"""A venv whose vLLM and SGLang are stand-ins, laid out as the real packages are."""

import json
import sys

from tests.support.programs import ROOT

_FILES = {
    "vllm-9.9.dist-info/METADATA": "Name: vllm\nVersion: 9.9\n",
    "vllm/platforms.py": "class current_platform:\n    is_unspecified = staticmethod(bool)\n",
    "vllm/utils/argparse_utils.py": "from argparse import ArgumentParser as FlexibleArgumentParser\n",
    "vllm/entrypoints/cli/serve.py": """
class ServeSubcommand:
    def subparser_init(self, subparsers):
        self.parser = subparsers.add_parser("serve", allow_abbrev=False)
        self.parser.add_argument("model")
        for flag in FLAGS.split():
            self.parser.add_argument(flag, nargs="?")
        return self.parser

    def validate(self, arguments):
        pass

FLAGS = '''--host --port --tensor-parallel-size --enable-prompt-tokens-details --kv-transfer-config
--max-model-len --api-key --nnodes --node-rank --master-addr --master-port --headless
--distributed-executor-backend --no-grpc'''
""",
    "sglang/__init__.py": "",
    "mooncake/__init__.py": "",
    "model/config.json": "{}",
    "model/model.safetensors": "0" * 1000,
}


def install(venv):
    """It has Mooncake and no NIXL. Each start of an engine adds a line to its file `starts`."""
    for name, text in _FILES.items():
        (path := venv / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (venv / "bin").mkdir()
    for name in ("vllm", "sglang"):
        (program := venv / "bin" / name).write_text(
            f"#!{sys.executable}\nimport runpy\nprint(file=open('{venv}/starts', 'a'))\n"
            f"runpy.run_path('{ROOT}/tests/support/fake_engine.py')\n"
        )
        program.chmod(0o755)
    env = {"PYTHONPATH": f"{venv}/site:{ROOT}", "STRICT": "1", "HF_HUB_OFFLINE": "1"}
    serve = {"engine": "vllm", "venv": str(venv), "model": f"{venv}/site/model", "env": env}
    return f"serve={json.dumps(serve)}"
