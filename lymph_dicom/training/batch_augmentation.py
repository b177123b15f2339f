"""Random changes of stain, exposure, focus, noise and compression for a whole batch, on its device."""

import io

import numpy as np
import torch
from PIL import Image
from scipy.fft import dct
from torch.nn import functional

from lymph_dicom.training.augmentation import STAINS
from lymph_dicom.training.image_stack import draw_uniform

BLUR_RADIUS_PX = 5
JPEG_BLOCK_PX = 8
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])


def _get_jpeg_steps() -> np.ndarray:
    """Return libjpeg's (3, 8, 8) quantization steps at quality 50, for Y, Cb and Cr."""
    stream = io.BytesIO()
    Image.new("RGB", (JPEG_BLOCK_PX, JPEG_BLOCK_PX)).save(stream, "JPEG", quality=50)
    tables = Image.open(stream).quantization  # type: ignore[attr-defined]
    return np.reshape([tables[0], tables[1], tables[1]], (3, JPEG_BLOCK_PX, JPEG_BLOCK_PX))


class BatchAugmenter:
    """Changes (n, height, width, 3) float pixels from 0 to 255. No pixel moves."""

    def __init__(self, device: torch.device) -> None:
        def to_tensor(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        self._device = device
        self._mix, self._unmix = to_tensor(STAINS.T), to_tensor(np.linalg.inv(STAINS.T))
        self._to_ycbcr, self._from_ycbcr = to_tensor(_TO_YCBCR.T), to_tensor(np.linalg.inv(_TO_YCBCR.T))
        self._dct = to_tensor(dct(np.eye(JPEG_BLOCK_PX), axis=0, norm="ortho"))
        self._jpeg_steps = to_tensor(_get_jpeg_steps())
        self._kernel_offsets = to_tensor(np.arange(-BLUR_RADIUS_PX, BLUR_RADIUS_PX + 1))

    def augment_pixels(
        self, pixels: torch.Tensor, color_strength: float = 1, max_blur_px: float = 2
    ) -> torch.Tensor:
        """Return `pixels` as another laboratory might have stained, scanned and stored them."""
        pixels = self._change_stains(pixels, color_strength)
        pixels = self._change_exposure(pixels, color_strength)
        pixels = self._change_focus(pixels, max_blur_px)
        pixels = pixels + torch.randn_like(pixels) * 7 * self._draw_value(pixels, 0, 1) ** 3
        return self._select_rows(0.5, self._compress_jpeg(pixels), pixels).clamp(0, 255).round()

    def transfer_stains(
        self, pixels: torch.Tensor, references: torch.Tensor, probability: float
    ) -> torch.Tensor:
        """Give some of `pixels` the mean and spread of each stain in the same row of `references`."""
        amounts, reference_amounts = (self._to_density(batch) @ self._unmix for batch in (pixels, references))
        (spread, mean), (reference_spread, reference_mean) = (
            torch.std_mean(batch, (1, 2), keepdim=True) for batch in (amounts, reference_amounts)
        )
        gain = (reference_spread / (spread + 1e-3)).clamp(0.5, 2) * self._draw_value(pixels, 0.7, 1.1)
        transferred = self._to_pixels(((amounts - mean) * gain + reference_mean) @ self._mix)
        return self._select_rows(probability, transferred, pixels)

    def _change_stains(self, pixels: torch.Tensor, strength: float) -> torch.Tensor:
        log_amounts = self._draw_value(pixels, -0.45, 0.45, 3) + self._draw_value(pixels, -0.35, 0.35)
        colors = self._mix + strength * draw_uniform(-0.12, 0.12, (len(pixels), 3, 3), self._device)
        amounts = self._to_density(pixels) @ self._unmix * (strength * log_amounts).exp()
        return self._select_rows(0.9, self._to_pixels(amounts @ colors[:, None]), pixels)

    def _change_exposure(self, pixels: torch.Tensor, strength: float) -> torch.Tensor:
        # A gamma of 1.8, in either direction, is what a missing or doubled color profile does.
        gamma = self._select_rows(
            0.4, self._draw_value(pixels, -0.7, 0.7), self._draw_value(pixels, -0.2, 0.2)
        ).exp()
        gain = (
            strength * (self._draw_value(pixels, -0.14, 0.14) + self._draw_value(pixels, -0.05, 0.05, 3))
        ).exp()
        pixels = 255 * (pixels / 255) ** gamma * gain
        gray = pixels.mean(-1, keepdim=True)
        return (gray + (pixels - gray) * (strength * self._draw_value(pixels, -0.35, 0.35)).exp()).clamp(
            0, 255
        )

    def _change_focus(self, pixels: torch.Tensor, max_blur_px: float) -> torch.Tensor:
        sigmas_px = 0.2 + max_blur_px * self._draw_value(pixels, 0, 1).view(-1, 1) ** 1.5
        kernels = (-0.5 * (self._kernel_offsets / sigmas_px) ** 2).softmax(1).repeat_interleave(3, 0)
        planes = pixels.permute(0, 3, 1, 2).flatten(0, 1)[None]
        planes = functional.pad(planes, [BLUR_RADIUS_PX] * 4, "replicate")
        for kernel in (kernels[:, None, None], kernels[:, None, :, None]):
            planes = functional.conv2d(planes, kernel, groups=len(kernels))
        blurred = planes[0].unflatten(0, (-1, 3)).permute(0, 2, 3, 1)
        # Cutting a crop interpolates, and so blurs: sharpening has to be common too.
        return self._select_rows(
            0.45, pixels + self._draw_value(pixels, 0, 1.6) * (pixels - blurred), blurred
        )

    def _compress_jpeg(self, pixels: torch.Tensor) -> torch.Tensor:
        """Quantize the DCT of each block as JPEG does, at a quality from about 35 to 95."""
        blocks = (pixels @ self._to_ycbcr).unflatten(2, (-1, JPEG_BLOCK_PX)).unflatten(1, (-1, JPEG_BLOCK_PX))
        steps = self._jpeg_steps * self._draw_value(pixels, 0.1, 1.4)[..., None, None]
        coefficients = torch.einsum("ua,nyaxbc,vb->nyxcuv", self._dct, blocks, self._dct)
        coefficients = (coefficients / steps).round() * steps
        blocks = torch.einsum("ua,nyxcuv,vb->nyaxbc", self._dct, coefficients, self._dct)
        return blocks.reshape(pixels.shape) @ self._from_ycbcr

    def _draw_value(
        self, batch: torch.Tensor, low: float, high: float, channel_count: int = 1
    ) -> torch.Tensor:
        return draw_uniform(low, high, (len(batch), 1, 1, channel_count), self._device)

    def _select_rows(
        self, probability: float, changed: torch.Tensor, unchanged: torch.Tensor
    ) -> torch.Tensor:
        return torch.where(self._draw_value(changed, 0, 1) < probability, changed, unchanged)

    @staticmethod
    def _to_density(pixels: torch.Tensor) -> torch.Tensor:
        return -((pixels + 1) / 256).log()

    @staticmethod
    def _to_pixels(density: torch.Tensor) -> torch.Tensor:
        return (256 * (-density).exp() - 1).clamp(0, 255)
