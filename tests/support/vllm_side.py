"""Run by vLLM's Python: `vllm_side.py LINES_AS_JSON`. Importing it once saves minutes."""

import json
import sys

from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser

for words in json.loads(sys.argv[1]):
    add_cli_args(parser := FlexibleArgumentParser())
    try:
        main(parser.parse_args(words))
    except (Exception, SystemExit) as error:
        print(f"REFUSED {words}: {error!r}")
