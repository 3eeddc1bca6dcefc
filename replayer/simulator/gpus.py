"""GPU presets, from their makers' specifications."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    tflops: float  # dense BF16
    memory_gib: float  # GDDR cards of data centres give a sixteenth of their nominal size to error correction
    memory_gb_per_s: float
    link_gb_per_s: float  # to its peers, one way
    max_num_batched_tokens: int  # this and the next are vLLM's defaults on the card
    max_num_seqs: int
    watts: int  # rated
    formats: tuple[str, ...] = ("fp8",)  # that it multiplies faster than BF16
    margin_gib: float = 1  # what vLLM leaves free, whatever share of the memory it is given


_BLACKWELL = ("fp8", "fp4")
GPUS = {
    "l4": Gpu(121, 22.5, 300, 32, 2048, 256, 72),
    "a10g": Gpu(70, 22.5, 600, 32, 2048, 256, 300, ()),
    "l40s": Gpu(362, 45, 864, 32, 2048, 256, 350),
    "a100-40gb": Gpu(312, 40, 1555, 300, 2048, 256, 400, ()),
    "a100": Gpu(312, 80, 2000, 300, 2048, 256, 400, ()),
    "h100": Gpu(989, 80, 3350, 450, 8192, 1024, 700),
    "h200": Gpu(989, 141, 4800, 450, 8192, 1024, 700),
    "b200": Gpu(2250, 180, 8000, 900, 16_384, 1024, 1000, _BLACKWELL),
    "b300": Gpu(2250, 268, 8000, 900, 16_384, 1024, 1100, _BLACKWELL),
    "gb200": Gpu(2500, 185, 8000, 900, 16_384, 1024, 1200, _BLACKWELL),
    "gb300": Gpu(2500, 277, 8000, 900, 16_384, 1024, 1400, _BLACKWELL),
    "rtx-4090": Gpu(165, 23.5, 1008, 32, 2048, 256, 450),
    "rtx-pro-6000": Gpu(468, 95.5, 1792, 64, 8192, 1024, 600, _BLACKWELL),
    "mi300x": Gpu(1307, 192, 5300, 448, 16_384, 1024, 750, margin_gib=2),
}
