from lmloom_huggingface.families.olmo2 import Olmo2
from lmloom_huggingface.family import Config
from lmloom_huggingface.options import Options
from lmloom_huggingface.rotary import FULL, SLIDING
from lmloom_huggingface.vetting import unimplemented


class Olmo3(Olmo2):
    """Like OLMo 2, with a window in three layers of every four. Only the fourth is stretched."""

    model_type, class_name = "olmo3", "Olmo3"
    settings = Olmo2.settings | {"sliding_window": "encoder.attention.window"}
    defaults = Olmo2.defaults | {"sliding_window": 4096, "rope_theta": 500_000.0}
    bases, mixed = {SLIDING: "rope_theta", FULL: "rope_theta"}, True
    example = {"sliding_window": 5, "num_hidden_layers": 4}

    def slides(self, config: Config, layer: int) -> bool:
        return bool((layer + 1) % 4)

    def read(self, config: Config) -> Options:
        """In transformers 5 the older key misses the layers with a window, so it is ambiguous.

        transformers 5.0 saves one table for all layers, which is clear unless it stretches them.
        """
        newer = config.get("rope_parameters")
        if isinstance(newer, dict) and newer.get("rope_type") == "default":
            config = config | {"rope_parameters": dict.fromkeys(self.bases, newer)}
        options, own = super().read(config), (config.get("rope_parameters") or {}).get(SLIDING)
        if config["rope_theta"] != self.defaults["rope_theta"] and "rope_theta" not in (own or {}):
            raise unimplemented("rope_theta", config["rope_theta"])
        return options

    def write(self, options: Options) -> Config:
        config = super().write(options)
        return config | {"sliding_window": config["sliding_window"] or 4096}
