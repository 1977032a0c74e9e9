"""Every published size, and a tiny model of each kind."""

from benchmarks.random_models.specs import (
    Text,
    Vision,
    awq,
    llava,
    minicpm,
    phi,
    qwen2,
    qwen3,
    qwen25,
    smolvlm,
)

SIGLIP_B, SIGLIP_SO = Vision(768, 3072, 12, 12), Vision(1152, 4304, 27, 16)
CLIP_L = Vision(1024, 4096, 24, 16)
QWEN2_TOWER = Vision(1280, 5120, 32, 16)
PHI3 = Text(3072, 8192, 32, 32, 32, 32064)
QWEN_7B, QWEN_72B = Text(3584, 18944, 28, 28, 4, 152064), Text(8192, 29568, 80, 64, 8, 152064)

PUBLISHED = {
    "SmolVLM-256M": smolvlm(Text(576, 1536, 30, 9, 3, 49280), SIGLIP_B, "idefics3"),
    "SmolVLM2-500M": smolvlm(Text(960, 2560, 32, 15, 5, 49280), SIGLIP_B),
    "SmolVLM2-2.2B": smolvlm(
        Text(2048, 8192, 24, 32, 32, 49280), SIGLIP_SO, tile=384, patch=14, shuffle=3
    ),
    "LLaVA-1.5-7B": llava(Text(4096, 11008, 32, 32, 32, 32064), CLIP_L),
    "LLaVA-1.5-13B": llava(Text(5120, 13824, 40, 40, 40, 32064), CLIP_L),
    "Phi-3-vision": phi(PHI3, 1024, crops=16),
    "Phi-3.5-vision": phi(PHI3, 1024, crops=4),
    "MiniCPM-Llama3-V-2.5": minicpm(Text(4096, 14336, 32, 32, 8, 128256), SIGLIP_SO),
    "Qwen2-VL-2B": qwen2(Text(1536, 8960, 28, 12, 2, 151936), QWEN2_TOWER, tied=True),
    "Qwen2-VL-7B": qwen2(QWEN_7B, QWEN2_TOWER),
    "Qwen2-VL-7B-AWQ": awq(qwen2(QWEN_7B, QWEN2_TOWER)),
    "Qwen2-VL-72B": qwen2(QWEN_72B, QWEN2_TOWER),
    "Qwen2-VL-72B-AWQ": awq(qwen2(QWEN_72B._replace(intermediate_size=29696), QWEN2_TOWER)),
    "Qwen2.5-VL-3B": qwen25(
        Text(2048, 11008, 36, 16, 2, 151936), Vision(1280, 3420, 32, 16), tied=True
    ),
    "Qwen2.5-VL-7B": qwen25(QWEN_7B, Vision(1280, 3420, 32, 16)),
    "Qwen2.5-VL-32B": qwen25(Text(5120, 27648, 64, 40, 8, 152064), Vision(1280, 3456, 32, 16)),
    "Qwen2.5-VL-72B": qwen25(QWEN_72B, Vision(1280, 3456, 32, 16)),
    "Qwen3-VL-2B": qwen3(Text(2048, 6144, 28, 16, 8, 151936), CLIP_L, [5, 11, 17], tied=True),
    "Qwen3-VL-4B": qwen3(Text(2560, 9728, 36, 32, 8, 151936), CLIP_L, [5, 11, 17], tied=True),
    "Qwen3-VL-8B": qwen3(Text(4096, 12288, 36, 32, 8, 151936), SIGLIP_SO, [8, 16, 24]),
    "Qwen3-VL-32B": qwen3(Text(5120, 25600, 64, 64, 8, 151936), SIGLIP_SO, [8, 16, 24]),
}

# Each keeps its family's head sizes, and any width that is awkward for the kernels.
_QWEN = Text(256, 128, 2, 2, 1, 512)
TINY = {
    "smolvlm": smolvlm(
        Text(96, 160, 2, 4, 2, 512), Vision(128, 192, 2, 2), "idefics3", 96, 8, 2, 3, context=2048
    ),
    "llava": llava(Text(128, 160, 2, 1, 1, 512), Vision(128, 192, 3, 2), size=84),
    "phi": phi(Text(192, 160, 2, 2, 2, 512), 64, crops=2, switch=400),
    "minicpm": minicpm(Text(256, 160, 2, 2, 1, 512), Vision(144, 208, 2, 2), scale=168, queries=40),
    "qwen2": qwen2(_QWEN, Vision(160, 320, 2, 2), tied=True, tokens=300),
    "qwen2.5": qwen25(_QWEN, Vision(160, 172, 3, 2), tokens=300),
    "qwen3": qwen3(Text(96, 128, 3, 2, 1, 512), Vision(144, 208, 3, 2), [0, 1], tokens=300),
    "awq": awq(qwen2(_QWEN._replace(intermediate_size=256), Vision(80, 160, 1, 1), tokens=300)),
}
