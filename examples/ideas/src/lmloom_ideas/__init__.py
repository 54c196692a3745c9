"""Research ideas as lmloom parts."""

import lmloom

PARTS = [
    ("encoder", "gated-conv", "gated_conv:GatedConv", "Causal convolutions with gates"),
    ("feed_forward", "hash-layers", "hash_layers:HashLayers", "Experts that go by the token"),
    ("projection", "mixture", "mixture:Mixture", "A mixture of softmaxes"),
    ("objective", "multi-token", "multi_token:MultiToken", "Predicts several tokens ahead"),
    ("drafter", "multi-token", "multi_token:Heads", "Drafts with the heads of multi-token"),
    ("objective", "diffusion", "diffusion:Diffusion", "Masked diffusion, with its upper bound"),
    ("decoder", "unmasking", "diffusion:Unmasking", "Writes a block at a time, in any order"),
    ("regularizer", "z-loss", "z_loss:ZLoss", "Keeps the softmax's normaliser near 1"),
    ("optimizer", "schedule-free", "schedule_free:ScheduleFree", "AdamW, averaged, with no decay"),
    ("head", "regression", "regression:Regression", "A number for a text or a pair"),
    ("loader", "curriculum", "curriculum:Curriculum", "Short texts first, and then longer ones"),
    ("norm", "dynamic-tanh", "dynamic_tanh:DynamicTanh", "A learned tanh in place of each norm"),
    ("positions", "t5-buckets", "t5_buckets:T5Buckets", "A bias for each range of distances"),
    ("residual", "u-net", "u_net:UNet", "Skips from the lower layers to the upper"),
    ("attention_mod", "output-gate", "output_gate:OutputGate", "A gate on each head's output"),
    ("adapter", "mup", "mup:MuP", "Learning rates that carry over to other widths"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in PARTS:
        registry.add(kind, name, f"lmloom_ideas.{place}", summary)
