"""Keeps the hub's token out of `training_args.bin`, which Transformers pickles beside the model and uploads with it."""

from typing import Any, Self


class _Unsaved(str):
    """It is copied as it is, and pickled as None."""

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return type(None), ()


def hide_hub_token(args: Any) -> None:
    if args.hub_token:
        args.hub_token = _Unsaved(args.hub_token)
    if isinstance(token := (getattr(args, "model_init_kwargs", None) or {}).get("token"), str):
        args.model_init_kwargs = args.model_init_kwargs | {"token": _Unsaved(token)}
