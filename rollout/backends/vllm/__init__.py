"""The only code that imports vLLM.

The engine is set up to compute what the policy does, wherever vLLM's own defaults differ from Transformers'. It gets
the pixels that the processor reads, where vLLM would put a transparent image on white and apply its EXIF rotation. It
gets no soft-capping under SDPA, and neither YaRN's `attn_factor` nor `dynamic` scaling. vLLM reads the config and the
tokenizer from a folder that is named after its content, because its compile cache goes by that name.
"""

from rollout.backends.vllm.process import prepare_environment

prepare_environment()  # vLLM reads it on import
