"""What PEFT leaves unsaid about a recipe's new adapter."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.utils import ModulesToSaveWrapper

logger = logging.getLogger(__name__)


@contextmanager
def explaining_dropout() -> Iterator[None]:
    """Which names mean a mixture's experts is known only once PEFT has matched them."""
    try:
        yield
    except ValueError as error:
        if "ParamWrapper" in str(error) and "lora_dropout" in str(error):
            raise ValueError(
                "PEFT has no dropout for LoRA on a mixture's experts or routers. Set `lora_dropout: 0`."
            ) from error
        raise


def warn_of_idle_targets(model: Any) -> None:
    """PEFT is content if any one name matches. A recipe may list several families' names, so this does not raise."""
    if not (config := getattr(model, "peft_config", {}).get("default")):
        return
    adapted = [f".{name}" for name in (*model.targeted_module_names, *model.targeted_parameter_names)]
    for key in ("target_modules", "target_parameters"):
        names = getattr(config, key) or ()
        for name in () if isinstance(names, str) else sorted(names):  # one string is a pattern
            if not any(one.endswith(f".{name}") for one in adapted):
                logger.warning("`lora_%s` names %r, which the model does not have. It gets no adapter.", key, name)
    copied = [name for name, module in model.named_modules() if isinstance(module, ModulesToSaveWrapper)]
    for name in config.modules_to_save or ():
        if not any(one.endswith(name) for one in copied):
            logger.warning("`lora_modules_to_save` names %r, which the model does not have. It is not trained.", name)
