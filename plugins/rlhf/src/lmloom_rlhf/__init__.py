"""Learning from preferences with lmloom: reward models, PPO, GRPO and DPO."""

import lmloom

_PARTS = [
    ("head", "reward", "reward_model:RewardHead", "One number for an answer to a prompt"),
    ("objective", "reward", "reward_model:BradleyTerry", "A reward model, from preferences"),
    ("objective", "dpo", "dpo:DPO", "Direct preference optimisation"),
    ("objective", "ppo", "ppo:PPO", "Reinforcement learning from a reward"),
    ("objective", "grpo", "grpo:GRPO", "Reinforcement learning from groups of answers"),
    ("task", "reward", "reward_model:Rewarding", "Rewards, and their accuracy on preferences"),
    ("reward", "correct", "rewards:Correct", "1 if an answer matches a field of its record"),
    ("reward", "function", "rewards:Function", "A callable that was passed from Python"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_rlhf.{place}", summary)
