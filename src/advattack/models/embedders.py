"""Published models as embedding networks, with their own preprocessing and without a classification head."""

from typing import Any

from torch import Tensor, nn

from advattack.models.classifier import Classifier
from advattack.models.classifier_options import PublishedOptions, is_timm_name
from advattack.models.published import load_pretrained, load_timm, wrap_pretrained


class PooledFeatures(nn.Module):
    """Returns a transformers model's (N, width) image embedding: projected, pooled, or else its first token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, pixel_values: Tensor, **inputs: Tensor) -> Tensor:
        embed = getattr(self.model, "get_image_features", self.model)
        outputs = embed(pixel_values=pixel_values, **inputs)
        if isinstance(outputs, Tensor):
            return outputs
        pooled = outputs.get("pooler_output")
        return outputs.last_hidden_state[:, 0] if pooled is None else pooled


def load_embedder(source: PublishedOptions, is_hub: bool) -> Classifier:
    """Load `classifier=hub` or `classifier=transformers`. A timm model keeps its head if `classes` is set."""
    if is_hub and is_timm_name(source.name):
        return load_timm(source, "classifier", keep_head=source.classes is not None)
    network, processor = load_pretrained(source, "classifier", "AutoModel", optional_prefix="pooler")
    return wrap_pretrained(PooledFeatures(network).eval(), processor, source, "classifier", None)
