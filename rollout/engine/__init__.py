"""The only code that imports vLLM."""

from rollout.engine.process import prepare_environment

prepare_environment()  # vLLM reads it on import
