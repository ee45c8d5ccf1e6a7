"""Keeps the hub's token out of trackers and of `training_args.bin`, which Transformers uploads with the model."""

from typing import Any, Self

# The settings that hold options for a loader, and the name of the token among those.
_WITHIN = {"model_init_kwargs": "token", "teacher_model_init_kwargs": "token", "engine_kwargs": "hf_token"}


class _Unsaved(str):
    """It is copied as it is, and pickled as None."""

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return type(None), ()


def hide_hub_token(args: Any) -> None:
    if args.hub_token:
        args.hub_token = _Unsaved(args.hub_token)
    for name, options in _holding_tokens(vars(args)).items():
        setattr(args, name, options | {_WITHIN[name]: _Unsaved(options[_WITHIN[name]])})


def without_inner_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        name: {key: value for key, value in options.items() if key != _WITHIN[name]}
        for name, options in _holding_tokens(settings).items()
    }


def _holding_tokens(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    given = {name: options for name in _WITHIN if isinstance(options := settings.get(name), dict)}
    return {name: options for name, options in given.items() if isinstance(options.get(_WITHIN[name]), str)}
