"""A verifiers environment of two turns: answer a sum, and then give it once more."""

import re

import verifiers.v1 as vf

__all__ = ["CheckedSumsEnv", "SumsTaskset"]


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [self.data.answer])


class SumsTaskset(vf.Taskset[SumTask, vf.TasksetConfig]):
    def load(self) -> list[SumTask]:
        pairs = [(a, b) for a in range(10) for b in range(10)]
        return [SumTask(SumData(prompt=f"What is {a} + {b}?", answer=str(a + b))) for a, b in pairs]


class CheckedSumsConfig(vf.EnvConfig):
    solver: vf.AgentConfig = vf.AgentConfig()


class CheckedSumsEnv(vf.Env[CheckedSumsConfig]):
    async def run(self, task: SumTask, agents: vf.Agents) -> None:
        async with agents.solver.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("Check it, and give only the number.")
