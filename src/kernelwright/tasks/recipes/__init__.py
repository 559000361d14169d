"""Problem files for six kinds of model, with public configurations and random weights."""

from pathlib import Path

from kernelwright.base.extras import require

# Name -> (what it is, the library that it needs).
RECIPES = {
    "decoder": ("SmolLM2-135M: a prompt, then decoding with a cache", "transformers"),
    "vit": ("ViT-B/16 on images of 224 pixels", "timm"),
    "cnn": ("ResNet-50 on images of 224 pixels", "transformers"),
    "diffusion": ("two blocks of DiT-XL/2, with its timestep embedding", "timm"),
    "speech": ("Whisper tiny's encoder on 30 seconds of audio", "transformers"),
    "recommender": ("DLRM as configured for Criteo's Kaggle data", "torch"),
}


def source_of(name: str, small: bool) -> str:
    require(f"the recipe {name}", "models", RECIPES[name][1])
    source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    return source.replace("\nSIZE = FULL\n", "\nSIZE = SMALL\n") if small else source
