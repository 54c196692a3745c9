"""Learning from preferences with lmloom: reward models, PPO, GRPO and DPO."""

import lmloom

_PARTS = [
    ("head", "reward", "preferences:RewardHead", "One number for an answer to a prompt"),
    ("objective", "reward", "preferences:BradleyTerry", "A reward model, from preferences"),
    ("objective", "dpo", "preferences:DPO", "Direct preference optimisation"),
    ("objective", "ppo", "reinforcement:PPO", "Reinforcement learning from a reward"),
    ("objective", "grpo", "reinforcement:GRPO", "Reinforcement learning from groups of answers"),
    ("task", "reward", "preferences:Rewarding", "Rewards, and their accuracy on preferences"),
    ("reward", "correct", "rewards:Correct", "1 if an answer matches a field of its record"),
    ("reward", "function", "rewards:Function", "A callable that was passed from Python"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_rlhf.{place}", summary)
