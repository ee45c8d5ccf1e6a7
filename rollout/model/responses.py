"""What a tokenizer's response parser needs to see of a prompt."""

import re
from typing import Any

_LONG_PROMPT, _RECENT_TOKENS = 1024, 128


def parser_prefix(tokenizer: Any, prompt: list[int]) -> list[int]:
    """Returns the end of a long prompt, if the reply's opening is in it.

    The parser decodes its whole prefix only to find that, so an episode's cost would grow with its turns squared.
    """
    template, recent = getattr(tokenizer, "response_template", None), prompt[-_RECENT_TOKENS:]
    if not template or len(prompt) <= _LONG_PROMPT:
        return prompt
    anchors = template.get("start_anchor") or []
    literals = [anchors] if isinstance(anchors, str) else anchors
    try:
        opening = re.compile(template.get("start_anchor_pattern") or "|".join(map(re.escape, literals)))
    except re.error:  # the parser's own patterns may be in a richer syntax
        return prompt
    return recent if opening.search(tokenizer.decode(recent)) else prompt
