"""Prompts with images. The policy sees each image as a run of tokens, and vLLM wants one placeholder for it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.image_transforms import to_pil_image
from transformers.image_utils import is_pil_image


class Images(NamedTuple):
    pixels: tuple[Any, ...]  # a PIL image for each
    digest: bytes  # a hash of their pixels
    placeholder_ids: list[int]  # the prompt with one token for each image


def images_in(messages: Sequence[Mapping[str, Any]]) -> list[Any]:
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    return [part["image"] for part in parts if part.get("type") == "image" and "image" in part]


def media_tokens(config: Any) -> list[int]:
    """Returns the tokens that stand for an image, a video or audio. They may lie outside the vocabulary."""
    tokens = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token for token in tokens if token is not None]


def media_bans(config: Any) -> dict[int, float]:
    """Returns a `logit_bias` that bans the media tokens. If one were drawn, it would have no media to stand for."""
    return {token: -100.0 for token in media_tokens(config) if 0 <= token < config.get_text_config().vocab_size}


def joined_features(features: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    """Transformers gives some features whole and some by image, and which depends on its release."""
    return features if isinstance(features, torch.Tensor) else torch.cat(list(features))


def are_equal(one: Any, other: Any) -> bool:
    """Compares rows that may hold images as arrays. An array counts as equal only to itself."""
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):
        return False


def digest(images: Sequence[Any]) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)
    for image in images:
        hasher.update(repr((image.mode, image.size, image.getpalette())).encode() + image.tobytes())
    return hasher.digest()


@dataclass
class ImageEncoder:
    processor: Any
    # An image's tokens, which depend only on its size.
    _runs: dict[tuple[int, int], list[int]] = field(default_factory=dict)

    def pixels_of(self, image: Any) -> Any:
        """Returns an RGB copy, as the processor reads it.

        vLLM would rotate it by its tags, and whiten transparent parts.
        """
        reader = self.processor.image_processor
        if isinstance(image, str):
            image = reader.fetch_images(image)
        if str(getattr(image, "dtype", "")).endswith("uint8"):
            image = to_pil_image(image[..., None] if image.ndim == 2 else image, do_rescale=False)
        if not is_pil_image(image):
            kind = getattr(image, "dtype", type(image).__name__)
            raise ValueError(f"an image must be a PIL image, a path or an array of uint8, not {kind}.")
        pixels = reader.process_image(image, do_convert_rgb=True)
        return to_pil_image(pixels, do_rescale=False, input_data_format="channels_first")

    def encode_text(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """Returns the token ids as the policy sees them, and the ids with one placeholder for each image."""
        placeholders = self.processor.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]
        if (found := text.count(self._placeholder)) != len(images):
            raise ValueError(f"the prompt has places for {found} images, but {len(images)} were given.")
        return self._process(text, images, add_special_tokens), placeholders

    def collapse(self, ids: list[int], images: Sequence[Any]) -> list[int]:
        """Turns ids that a processor has already expanded back into ids with one placeholder for each image."""
        collapsed: list[int] = []
        for number, image in enumerate(images):
            if image.size not in self._runs:
                self._runs[image.size] = self._process(self._placeholder, [image], add_special_tokens=False)
            run = self._runs[image.size]
            # Gemma 3 puts blank lines around an image, and they merge with any newline beside them.
            before, after = (text if (text := self._text(end)).isspace() else "" for end in (run[0], run[-1]))
            run = run[bool(before) : len(run) - bool(after)]
            at = next((at for at, token in enumerate(ids) if token == run[0] and ids[at : at + len(run)] == run), None)
            if at is None:
                raise ValueError(
                    f"the token ids lack the {len(run)} tokens that the processor makes for image {number}."
                )
            head, ids = ids[:at], ids[at + len(run) :]
            if before and head:
                head[-1:] = self._ids(self._text(head[-1]).removesuffix(before))
            if after and ids:
                ids[:1] = self._ids(self._text(ids[0]).removeprefix(after))
            collapsed += [*head, self.processor.tokenizer.convert_tokens_to_ids(self._placeholder)]
        return collapsed + ids

    def _text(self, token: int) -> str:
        return self.processor.tokenizer.decode([token])

    def _ids(self, text: str) -> list[int]:
        return self.processor.tokenizer(text, add_special_tokens=False)["input_ids"]

    @property
    def _placeholder(self) -> str:
        return str(self.processor.image_token)

    def _process(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> list[int]:
        inputs = self.processor(text=[text], images=[list(images)], add_special_tokens=add_special_tokens)
        return [int(token) for token in inputs["input_ids"][0]]
