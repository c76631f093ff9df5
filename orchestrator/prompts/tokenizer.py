"""One small interface over every tokenizer: count the tokens in texts, and suggest short words."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.console import one_line, waiting
from orchestrator.errors import InputError, TargetError
from orchestrator.scenario.endpoints import parse_url, plain_endpoint, route_url
from orchestrator.scenario.schema import TokenizerKeys
from workers.client.recorder import estimate_tokens
from workers.model.target import Target
from workers.transport.fetch import HttpRequest, HttpResponse, fetch

Encode = Callable[[str], Sequence[int]]
Decode = Callable[[list[int]], str]
_MISTRAL_FILES = ("tekken*.json", "tokenizer.model.v*")


@dataclass(frozen=True)
class Tokenizer:
    mode: str
    name: str | None
    count_each: Callable[[Sequence[str]], list[int]]  # never with special tokens or a template
    vocabulary: Callable[[], Iterator[str]] = lambda: iter(())
    warnings: tuple[str, ...] = ()  # about how it was chosen

    def __str__(self) -> str:
        if self.mode == "none":
            return "no tokenizer, so lengths are approximate"
        return "the server's /tokenize" if self.mode == "server" else f"{self.name} ({self.mode})"

    @property
    def exact(self) -> bool:
        return self.mode != "none"

    def count(self, text: str) -> int:
        return self.count_each([text])[0]


NONE = Tokenizer("none", None, lambda texts: [estimate_tokens(text) for text in texts])


@waiting("Loading the tokenizer")
def load_tokenizer(
    keys: TokenizerKeys,
    name: str | None,
    server: Callable[[], Tokenizer | None],
    warnings: list[str],
) -> Tokenizer:
    """The tokenizer asked for; for `auto`, the best one available. `name` is the model's."""
    name = keys.name or name
    if keys.mode == "none":
        return NONE
    if keys.mode == "server":
        if (found := server()) is None:
            raise InputError("the server has no /tokenize route that we know; set tokenizer.name.")
        return found
    if keys.mode != "auto" or (keys.name and _looks_like_path(keys.name)):
        if name is None:
            raise InputError(f"tokenizer.mode={keys.mode} needs tokenizer.name.")
        return _named(name, keys, download=True)

    # Prefer a local tokenizer, then the server's /tokenize, and only then a download.
    if name and (keys.name or _at_hand(name)):
        try:
            return _named(name, keys, download=bool(keys.name))
        except InputError as error:
            if keys.name:
                warnings.append(f"Another tokenizer is used, since we {error}")
    if found := server():
        return found
    if name and not keys.name and name.count("/") == 1 and not _looks_like_path(name):
        with suppress(InputError):
            return _named(name, keys, download=True)
    return NONE


def _looks_like_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(name)


def _at_hand(name: str) -> bool:
    if os.path.isdir(name):
        return True
    if name.count("/") != 1:
        return False
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--")).is_dir()


def _named(name: str, keys: TokenizerKeys, *, download: bool) -> Tokenizer:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    path = Path(name).expanduser()
    if _looks_like_path(name) and not path.exists():
        raise InputError(f"cannot load the tokenizer {name}: there is no such folder.")
    only_mistral = _mistral_file(path) and not (path / "tokenizer.json").exists()
    loader = _mistral if keys.mode == "mistral" or (keys.mode == "auto" and only_mistral) else _hf
    try:
        try:
            return loader(str(path) if path.exists() else name, keys, True)
        except Exception:
            if path.exists() or not download:
                raise
            if not hub_answers():
                raise OSError("it is not cached, and the model hub cannot be reached") from None
            return loader(name, keys, False)
    except InputError:
        raise
    except Exception as error:  # tokenizer libraries raise errors of every kind
        remote = "trust_remote_code" in str(error)
        advice = "tokenizer.trust_remote_code=true" if remote else "tokenizer.name to a folder"
        reason = one_line(str(error).strip().partition("\n")[0]).rstrip(".")
        raise InputError(f"cannot load the tokenizer {name}: {reason}. Set {advice}.") from None


def hub_answers() -> bool:
    """Whether a download is worth trying: offline, the hub's own client retries for minutes."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return False
    hub = plain_endpoint(parse_url(constants.ENDPOINT, "HF_ENDPOINT"))
    return fetch(Target([hub], insecure=True), [HttpRequest(hub, hub.url)])[0].status is not None


def _hf(name: str, keys: TokenizerKeys, local: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        name, trust_remote_code=keys.trust_remote_code, local_files_only=local
    )
    encode = partial(tokenizer.encode, add_special_tokens=False)
    return wrap("hf", name, encode, tokenizer.decode, tokenizer.vocab_size)


def _mistral(name: str, keys: TokenizerKeys, local: bool) -> Tokenizer:
    try:
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    except ImportError:
        lacking = "mistral-common; install tokenstorm with its [mistral] extra"
        raise InputError(f"cannot load the tokenizer {name} without {lacking}.") from None
    path = Path(name)
    if not path.exists():
        from huggingface_hub import snapshot_download

        path = Path(snapshot_download(name, allow_patterns=_MISTRAL_FILES, local_files_only=local))
    if (file := _mistral_file(path)) is None:
        raise OSError("it has no tekken.json or tokenizer.model.v*")
    tokenizer = MistralTokenizer.from_file(str(file)).instruct_tokenizer.tokenizer
    encode = partial(tokenizer.encode, bos=False, eos=False)
    return wrap("mistral", name, encode, tokenizer.decode, tokenizer.n_words)


def _mistral_file(path: Path) -> Path | None:
    found = [file for pattern in _MISTRAL_FILES for file in sorted(path.glob(pattern))]
    return path if path.is_file() else found[0] if found else None


def wrap(mode: str, name: str, encode: Encode, decode: Decode, size: int) -> Tokenizer:
    """A local tokenizer. It is only ever given one text at a time, since not all take a list."""
    if not encode("a word"):
        raise OSError("it has no vocabulary")
    return Tokenizer(
        mode,
        name,
        lambda texts: [len(encode(text)) for text in texts],
        lambda: (decode([token]).strip() for token in range(size)),
    )


def server_tokenizer(target: Target, model: str | None) -> Tokenizer | None:
    endpoint = target.endpoints[0]
    url = route_url(endpoint, "/tokenize")

    def ask(texts: Sequence[str], timeout_s: float) -> list[int | None]:
        # vLLM and SGLang read `prompt`, llama.cpp `content` and TGI `inputs`.
        shared = {"add_special_tokens": False} | ({"model": model} if model else {})
        bodies = [shared | dict.fromkeys(("prompt", "content", "inputs"), text) for text in texts]
        answers = fetch(target, [HttpRequest(endpoint, url, body) for body in bodies], timeout_s)
        return [_token_count(answer) for answer in answers]

    (one,) = ask(["the"], 3)
    if not one:
        return None
    extra = one - 1  # a BOS token, from servers that always add it

    def count_each(texts: Sequence[str]) -> list[int]:
        counts = ask(texts, 30)
        if None in counts:
            raise TargetError(f"{endpoint.label} stopped answering /tokenize; set tokenizer.name.")
        return [max(0, (count or 0) - extra) for count in counts]

    return Tokenizer("server", model, count_each)


def _token_count(answer: HttpResponse) -> int | None:
    if answer.status == 200 and answer.body.lstrip().startswith(b"["):  # TGI's bare list
        answer = HttpResponse(200, b'{"tokens":%b}' % answer.body)
    body = answer.json()
    tokens, count = body.get("tokens"), body.get("count")
    return len(tokens) if isinstance(tokens, list) else count if isinstance(count, int) else None
