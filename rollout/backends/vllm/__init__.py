"""The only code that imports vLLM."""

from rollout.backends.vllm.process import prepare_environment

prepare_environment()  # vLLM reads it on import
