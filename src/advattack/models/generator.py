"""The wrapper that gives every generator one interface: latents and labels in, 8-bit images out."""

from typing import Literal

from torch import Tensor, nn

from advattack.models.black_box import BlackBoxModel, get_input_dtype


class Generator(nn.Module):
    """Maps (N, latent_dim) latents and (N,) labels to (N, channels, height, width) images in 0..1.

    Args:
        network: Called as `network(z, labels)`. It is frozen in place, so it must be a copy of a user's module.
        latent_dim: The length of a latent vector.
        output_range: The network's values for black and for white.
        fingerprint: A hash of the weights.
        layout: The axis order of the network's output.
        truncation: A factor applied to the latents.
        classes: The class count, if `class_names` is unknown.
        class_names: The names in label order.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        latent_dim: int,
        output_range: tuple[float, float],
        fingerprint: str,
        layout: Literal["nchw", "nhwc"] = "nchw",
        truncation: float = 1.0,
        classes: int | None = None,
        class_names: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.latent_dim, self.output_range = network, latent_dim, output_range
        self.layout, self.truncation, self.fingerprint = layout, truncation, fingerprint
        self.name = "generator"
        self.class_names, self.classes = class_names, len(class_names) if class_names else classes
        self.differentiable = not isinstance(network, BlackBoxModel)
        self.input_dtype = get_input_dtype(network)
        self.eval().requires_grad_(False)

    def generate_unrounded(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return float (N, channels, height, width) images with `output_range` mapped to 0..1, not clipped."""
        images = self.network((z * self.truncation).to(self.input_dtype), labels).float()
        if images.ndim == 3:
            images = images[:, None]
        elif self.layout == "nhwc":
            images = images.permute(0, 3, 1, 2)
        low, high = self.output_range
        return (images - low) / (high - low)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return the images clipped and quantized to multiples of 1/255, as a PNG would store them."""
        images = self.generate_unrounded(z, labels)
        return (images.clamp(0, 1) * 255).round() / 255 + images * 0  # the last term keeps a NaN visible
