"""Run by vLLM's Python: `vllm_side.py bench|serve LINES_AS_JSON`. Importing it once saves minutes."""

import json
import sys

from vllm.utils.argparse_utils import FlexibleArgumentParser

if sys.argv[1] == "bench":
    from vllm.benchmarks.serve import add_cli_args, main
else:
    from vllm.entrypoints.common.cli_args import make_arg_parser as add_cli_args
    from vllm.entrypoints.common.cli_args import validate_parsed_serve_args as main

for words in json.loads(sys.argv[2]):
    add_cli_args(parser := FlexibleArgumentParser())
    try:
        main(parser.parse_args(words))
    except (Exception, SystemExit) as error:
        print(f"REFUSED {words}: {error!r}")
