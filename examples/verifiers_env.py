"""Plays a verifiers environment, which calls `/inference/v1/generate`. It needs `pip install verifiers`.

python -m recipes.train --config examples/verifiers_env.yaml
"""

import verifiers.v1 as vf
from checked_sums import SumData, SumTask

from rollout import Episode

# Without a runtime, verifiers would rent a remote sandbox. The harness `null` is a plain chat, which runs no code.
SOLVER = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
ENVIRONMENT = vf.load_environment(vf.resolve_env_config({"taskset": {"id": "checked_sums"}, "solver": SOLVER}))


async def play(episode: Episode, prompt: list[dict], answer: str) -> float:
    # It reads a key only from a variable, which the episodes would share. So the key goes into a header.
    headers = {"Authorization": f"Bearer {episode.api_key}"}
    client = vf.TrainClientConfig(base_url=episode.base_url, api_key_var="NO_SUCH_KEY", headers=headers)
    task = SumTask(SumData(prompt=prompt[-1]["content"], answer=answer))
    played = await ENVIRONMENT.run_episode(task, vf.ModelContext(episode.model, client))
    if not played.ok:
        raise RuntimeError(f"The episode failed: {played.errors or played.traces[0].errors}")
    return played.traces[0].reward
