"""A JPEG XL picture. imagecodecs gives only samples, so its libjxl is asked for the header."""

import ctypes
from importlib import import_module

import imagecodecs
import numpy as np
from PIL import Image

from lensq.media.document import check_size
from lensq.media.pixels import as_seen, from_samples
from lensq.protocol.errors import JobError

COLOUR_ENCODING = 0x100  # JXL_DEC_COLOR_ENCODING, the event that ends the header
OF_THE_SAMPLES = 1  # JXL_COLOR_PROFILE_TARGET_DATA

libjxl = ctypes.CDLL(import_module("imagecodecs._jpegxl").__file__)
libjxl.JxlDecoderCreate.restype = ctypes.c_void_p


class BasicInfo(ctypes.Structure):
    _fields_ = (
        ("have_container", ctypes.c_int32),
        ("xsize", ctypes.c_uint32),
        ("ysize", ctypes.c_uint32),
        ("bits_per_sample", ctypes.c_uint32),
        ("unused", ctypes.c_uint32 * 9),
        ("num_color_channels", ctypes.c_uint32),
        ("num_extra_channels", ctypes.c_uint32),
        ("alpha_bits", ctypes.c_uint32),
        ("alpha_exponent_bits", ctypes.c_uint32),
        ("alpha_premultiplied", ctypes.c_int32),
        ("rest", ctypes.c_uint8 * 256),
    )


def read(data: bytes) -> Image.Image:
    """The decoder applies the file's own rotation."""
    info, profile = _header(data)
    check_size(info.xsize, info.ysize)
    if info.num_extra_channels > bool(info.alpha_bits):
        message = "the JPEG XL has extra channels, such as inks or depth; save it as RGB"
        raise JobError("unsupported_image", message)
    samples, bits = imagecodecs.jpegxl_decode(data, index=0, numthreads=1), info.bits_per_sample
    samples = samples.reshape(info.ysize, info.xsize, -1)
    if samples.dtype.kind == "f":  # the format fixes white at 1
        samples, bits = (samples.clip(0, 1) * 255).round().astype(np.uint8), 8
    mode = "L" if info.num_color_channels == 1 else "RGB"
    alpha = samples[..., -1] if info.alpha_bits else None
    image = from_samples(samples, bits, mode, alpha, bool(info.alpha_premultiplied))
    return as_seen(image, profile)


def _header(data: bytes) -> tuple[BasicInfo, bytes]:
    decoder = ctypes.c_void_p(libjxl.JxlDecoderCreate(None))
    try:
        libjxl.JxlDecoderSubscribeEvents(decoder, COLOUR_ENCODING)
        libjxl.JxlDecoderSetInput(decoder, data, ctypes.c_size_t(len(data)))
        if libjxl.JxlDecoderProcessInput(decoder) != COLOUR_ENCODING:
            raise ValueError("its header is cut short or broken")
        info, size = BasicInfo(), ctypes.c_size_t()
        libjxl.JxlDecoderGetBasicInfo(decoder, ctypes.byref(info))
        libjxl.JxlDecoderGetICCProfileSize(decoder, OF_THE_SAMPLES, ctypes.byref(size))
        profile = ctypes.create_string_buffer(size.value)
        libjxl.JxlDecoderGetColorAsICCProfile(decoder, OF_THE_SAMPLES, profile, size)
        return info, profile.raw
    finally:
        libjxl.JxlDecoderDestroy(decoder)
