"""Rewrites grammars to name added tokens, such as Qwen3's `<think>`, by id. llguidance does not match them as text.

In a few places the model has to spell such a tag in smaller tokens, which is still valid text: in a JSON schema, a
`choice` of more than 500 strings, a Lark terminal, and a grammar with `%ignore`, `%json` or `%regex`. So it does in a
regex that repeats a group with the tag in it, sets flags other than a leading `(?s)` or `(?m)`, or has over 64 options.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import product

_MAX_BRANCHES = 64
_STRING, _REGEX = r'"(?:\\.|[^"\\\n])*"', r"/(?:\\.|[^/\\\n])+/"
_LARK = re.compile(
    rf"^[ \t]*[?!]?(?P<name>[\w-]+)(?P<options>[.\[][^:\n]*)?[ \t]*:|(?://|#).*|<[^<>\s]+>"
    rf"|(?P<literal>{_STRING}|{_REGEX})(?P<flags>[a-z]*)",
    re.MULTILINE,
)
_ATOM = re.compile(
    r"\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]|\(\?[a-zA-Z-]*\)|\((?:\?[a-zA-Z-]*:|\?P?<\w+>)?|\\.|.", re.DOTALL
)
Branch = list[str | int]  # pieces of a regex, and token ids


def name_tokens(lark: str, tokens: Mapping[str, int]) -> str:
    """Replaces each token's text with its id wherever Lark allows that: in a rule, but not in a terminal."""
    if "%ignore" in lark or "%json" in lark or "%regex" in lark:
        return lark
    in_plain_rule = False

    def rewrite(found: re.Match[str]) -> str:
        nonlocal in_plain_rule
        if found["name"]:
            in_plain_rule = not found["name"].isupper() and "[" not in (found["options"] or "")
        if not (in_plain_rule and found["literal"]) or found["flags"] or not mentioned(found[0], tokens):
            return found[0]
        try:
            return _split_string(found[0], tokens) if found[0][0] == '"' else _split_regex(found[0][1:-1], tokens)
        except (ValueError, RecursionError):
            return found[0]

    return _LARK.sub(rewrite, lark)


def mentioned(lark: str, tokens: Mapping[str, int]) -> bool:
    """Whether a string or regex of the grammar has the text of one of the tokens."""
    texts = "\n".join(found["literal"] or "" for found in _LARK.finditer(lark))
    texts = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), texts).replace("\\", "")
    return any(token in texts for token in tokens)


def _split_string(literal: str, tokens: Mapping[str, int]) -> str:
    pieces = filter(None, re.split(f"({_any_of(tokens)})", json.loads(literal)))
    written = (f"<[{tokens[one]}]>" if one in tokens else json.dumps(one, ensure_ascii=False) for one in pieces)
    return f"({' '.join(written)})"


def _any_of(tokens: Mapping[str, int]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))


def _split_regex(regex: str, tokens: Mapping[str, int]) -> str:
    """Rewrites a regex as a choice among a few sequences of regexes and token ids, or raises `ValueError`."""
    atoms: list[str] = _ATOM.findall(regex)
    flags = atoms.pop(0) if re.fullmatch(r"\(\?[sm]+\)", atoms[0]) else ""
    if any(re.fullmatch(r"\(\?[a-zA-Z-]*\)", atom) for atom in atoms):
        raise ValueError("flags that begin midway")

    def written(branch: Branch) -> str:
        pieces = re.split(r"\0(\d+)\0", "".join(f"\0{one}\0" if isinstance(one, int) else one for one in branch))
        return " ".join(f"<[{one}]>" if at % 2 else f"/{flags}{one}/" for at, one in enumerate(pieces) if one) or '""'

    return f"({' | '.join(map(written, _branches(_with_tokens(atoms, tokens))))})"


def _with_tokens(atoms: list[str], tokens: Mapping[str, int]) -> Iterator[str | int]:
    """Replaces each run of atoms that spells a token with its id, unless a quantifier applies to its last letter."""
    letters = "".join(one[-1] if re.fullmatch(r"\\\W|[^.^$*+?{}()|\\]", one) else "\0" for one in atoms)
    at = 0
    for found in re.finditer(_any_of(tokens), letters):
        if atoms[found.end() : found.end() + 1] not in (["*"], ["+"], ["?"], ["{"]):
            yield from atoms[at : found.start()]
            yield tokens[found[0]]
            at = found.end()
    yield from atoms[at:]


def _branches(atoms: Iterator[str | int]) -> list[Branch]:
    """Returns the alternatives up to the end of the current group.

    An inner group is expanded only if it holds a token.
    """
    options: list[list[list[Branch]]] = [[]]  # for each side of a `|`, the branches of each of its parts
    for atom in atoms:
        parts = options[-1]
        if atom == ")":
            break
        if atom == "|":
            options.append([])
        elif atom in ("?", "*", "+", "{") and parts and _holds_token(parts[-1]):
            if atom != "?":
                raise ValueError("a token in a repeated group")
            parts[-1].append([])
        elif isinstance(atom, str) and atom[0] == "(":
            inner = _branches(atoms)
            if _holds_token(inner) and re.fullmatch(r"\(\?[a-zA-Z-]+:", atom):
                raise ValueError("a token in a group with flags")
            parts.append(
                inner if _holds_token(inner) else [[atom, "|".join("".join(map(str, one)) for one in inner), ")"]]
            )
        else:
            parts.append([[atom]])
    branches = []
    for parts in options:
        for chosen in product(*parts):
            branches.append([piece for part in chosen for piece in part])
            if len(branches) > _MAX_BRANCHES and _holds_token(branches):
                raise ValueError("too many branches")
    return branches


def _holds_token(branches: list[Branch]) -> bool:
    return any(isinstance(piece, int) for branch in branches for piece in branch)
