"""transformers has renamed the keyword for a model's cache, and the field that returns it."""

from kernelwright.base.extras import require


def cache_keyword() -> str:
    require("decoding", "models", "transformers")
    from transformers.modeling_outputs import CausalLMOutputWithPast

    return "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
