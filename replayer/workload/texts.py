"""Users' own prompts."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replayer.core.errors import InputError
from replayer.core.prefixes import Prefixes
from replayer.core.tables import Ints
from replayer.traces.text import as_text, open_bytes
from replayer.workload.messages import Prompt, estimated_tokens, plain_text
from replayer.workload.scenario import MAX_TOKENS
from replayer.workload.shared_prefixes import find_sharing

MAX_CHARS = 1 << 30


@dataclass(frozen=True)
class Texts:
    prompts: list[Prompt]
    input_tokens: Ints  # estimates, since only the server can count them
    output_tokens: Ints  # 0 where the line gives none
    opening_chars: Ints
    prefixes: Prefixes
    nodes: Ints


def read_texts(path: Path) -> Texts:
    prompts, outputs, chars = [], [], 0
    with open_bytes(path) as file, as_text(file, path, newline=None) as lines:
        for number, line in enumerate(lines, 1):
            if (chars := chars + len(line)) > MAX_CHARS:
                raise InputError(f"{path} is over 1 GiB, the limit for prompts. Use a sample of them.")
            if line.strip():
                prompt, output_tokens = _parse(line, f"{path}, line {number}")
                prompts.append(prompt)
                outputs.append(output_tokens)
    if not prompts:
        raise InputError(f"{path} holds no prompt.")
    inputs = [estimated_tokens(plain_text(prompt)) for prompt in prompts]
    return Texts(prompts, np.array(inputs), np.array(outputs), *find_sharing(prompts))


def _parse(line: str, place: str) -> tuple[Prompt, int]:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON ({error}). Write one JSON object on each line.") from None
    record = record if isinstance(record, dict) else {"text": record}
    prompt = record.get("messages") or record.get("text") or record.get("prompt")
    is_chat = isinstance(prompt, list) and all(isinstance(each, dict) and "role" in each for each in prompt)
    if not prompt or not (isinstance(prompt, str) or is_chat):
        raise InputError(f"{place}: it needs 'text', or 'messages' that each have a role.")
    output_tokens = record.get("max_tokens") or record.get("output_tokens") or 0
    if type(output_tokens) is not int or not 0 <= output_tokens <= MAX_TOKENS:
        raise InputError(f"{place}: max_tokens must be a whole number from 1 to {MAX_TOKENS:,}.")
    return prompt, output_tokens
