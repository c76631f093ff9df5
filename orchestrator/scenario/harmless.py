"""Which names and values are known to be harmless, and which look secret.

A name is that of a flag, an environment variable, a header or a JSON field. Case and the choice of
`-` or `_` do not matter.
"""

import re


def _names(words: str, before: str = r"(^|[-_.])") -> re.Pattern[str]:
    """Matches the names that end in one of these words."""
    return re.compile(rf"{before}({'|'.join(words.replace('_', '[-_]?').split())})$", re.I)


# These only prove who we are, so a new value does not change what a run measures.
_CREDENTIALS = """(api|access|auth|secret|private|subscription|functions|account|license)_keys?(_id)? ^key
    (api|access|auth)_tokens token secrets? passw(or)?ds? passphrase pass pwd auth authorization
    credentials? cookies? signature sig jwt bearer"""
CREDENTIAL_NAME = _names(_CREDENTIALS, before="")
SECRET_NAME = _names(
    rf"""{_CREDENTIALS} keys? headers dsn conn(ection)?_str(ing)? (^|[-_.])(pw|pin|otp)
    (secret|passw|api_key)[\w-]*""",
    before="",
)

# Their values are kept if they are one word, unlike a key: a choice, a path or an address.
SETTING_NAME = _names(
    """alias (hf|docker)_repo lora adapter dtype quantiz(e|ation) backend parser format mode method policy
    algorithm algo strategy type kind level role devices? runner task pooling scaling numa scheduler
    impl loader cache_type_[kv] dir path home root file cache config template plugins? modules?
    host addr address ip port endpoint urls? proxy ifname hca debug subsys proto arch_list alloc_conf
    effort verbosity summary service_tier tool_choice modalities include truncation direction
    custom_ops language voice samplers region pythonpath tmpdir lang lc_all tz
    ^(name|prefill|decode|image|gpus|network|ipc|m|hf|md|ctk|ctv|sm|dev|q|dpb)""",
    before=r"^(?!(.*[-_.])?(auth|token|key|credentials?|login)[-_.])(.*[-_.])?",
)
# Their values are kept whatever their shape.
TEXT_NAME = _names(
    """model model_(name|id|path) tokenizer revision architectures kv_connector visible_devices stop
    stop_sequences description grammar regex ebnf choice chat_template lora_modules override_tensor
    mm_per_prompt ^ot"""
)
SCHEMA_NAME = _names("schema guided_json")
LIST_FLAG = _names("served_model_name worker_urls lora_modules api_keys")  # with several values
PLAIN_HEADER = re.compile(r"accept.*|content-type|user-agent|host|anthropic-version", re.I)
PLAIN_QUERY = re.compile(r"api-version|endpoint_override|scheme|region|allow_\w+")

ONE_WORD = re.compile(r"[\w./:,+~^*{}\[\]-]+")
# Numbers, with a unit or in a list; booleans; and the {names} that we fill in.
PLAIN_VALUE = re.compile(
    r"([-+.,:\d]|\de|\{[a-z_\d]+\})*|[\d.]+([kmgt]i?b?|[mun]?s|h|%)"
    r"|true|false|on|off|yes|no|auto|none|null|all|localhost",
    re.I,
)
FLAG = re.compile(r"--([a-zA-Z][\w.-]*)?|-[a-zA-Z]{1,5}\d?(\.[\w.]+)?|-[a-z]+(-[a-z]+)+")
# What may stand in a command without a flag before it: programs, shell operators and files.
COMMAND_WORD = re.compile(
    r"serve|run|exec|env|export|cd|source|(ba)?sh|python[\d.]*|uv|docker|vllm|sglang|llama-server"
    r"|[&|;\\]+|[.~]*/[\w./-]+|[\w./-]+\.(py|sh|gguf|ya?ml|json)|[\w.-]+/[\w./-]+:[\w.-]+"
)

KEY_PREFIX = re.compile(
    r"(?i:\bbearer) \S|^(?i:basic|token) \S+$|\b(sk-|hf_|gh[pos]_|eyJ|AKIA)[\w-]{16}|^sk-"
)
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.I)


def looks_like_key(text: str) -> bool:
    """Whether it has a key's prefix, or a run of characters that reads as random."""
    for run in re.findall(r"[a-zA-Z\d]{10,}", text):
        syllables = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)
        longest = 23 if run.isalpha() or run.isdigit() else 15
        if len(run) > longest or len(run) < 2.5 * len(syllables):
            return True
    return bool(KEY_PREFIX.search(text) or _UUID.search(text))
