"""`GRPOConfig` and `GRPOTrainer`."""

from dataclasses import dataclass
from typing import Any

import trl

from trainers.arguments import RolloutArguments
from trainers.mixin import SamplerMixin
from trainers.scoring import SupportScorer


@dataclass
class GRPOConfig(RolloutArguments, trl.GRPOConfig):
    """TRL's arguments, each with its meaning, and those of `RolloutArguments`."""

    _VALID_DICT_FIELDS = [*trl.GRPOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012


class GRPOTrainer(SamplerMixin, trl.GRPOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.GRPOConfig`."""

    _config_class = GRPOConfig

    def _get_per_token_logps_and_entropies(
        self, model: Any, *args: Any, sampling_mask: Any = None, **kwargs: Any
    ) -> Any:
        if sampling_mask is not None and self.sampler:
            supports = self.vllm_generation.supports[self._mode]
            model = SupportScorer(model, supports, self.temperature, self.args.cast_lm_head_to_fp32)
            sampling_mask = sampling_mask[:, :1]
        return super()._get_per_token_logps_and_entropies(model, *args, sampling_mask=sampling_mask, **kwargs)
