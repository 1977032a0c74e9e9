"""Makes the files in this folder. It needs pillow-heif and PyMuPDF, since lensq's own libraries
can neither encode HEIC nor encrypt.

Each picture is four flat quarters: red and green above, blue and grey below.
"""

from pathlib import Path

import numpy as np
import pillow_heif
import pymupdf
from PIL import Image

QUARTERS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [128] * 3]], np.uint8)
PIXELS = QUARTERS.repeat(32, axis=0).repeat(48, axis=1)


def save(name, picture, **options):
    picture.save(Path(__file__).with_name(f"{name}.heic"), quality=90, chroma=444, **options)


def deep(mode, pixels):
    return pillow_heif.from_bytes(mode, (96, 64), (pixels.astype("<u2") * 257).tobytes())


if __name__ == "__main__":
    pillow_heif.register_heif_opener()
    plain, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6
    save("thumbnail", plain, thumbnails=[32])
    save("turned", plain, exif=exif.tobytes())  # as a phone does: in `irot`, and again in EXIF
    save("two", plain, save_all=True, append_images=[plain.rotate(180)], primary_index=1)
    clear = plain.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 96, 32))
    save("clear-top", clear)
    save("ten-bits", deep("RGB;16", PIXELS))
    pillow_heif.options.SAVE_HDR_TO_12_BIT = True
    save("twelve-bits", deep("RGB;16", PIXELS))
    save("twelve-bits-grey", deep("I;16", PIXELS[..., 0]))

    document = pymupdf.open()
    page = document.new_page(width=96, height=64)
    for row, column in np.ndindex(2, 2):
        quarter = (48 * column, 32 * row, 48 * column + 48, 32 * row + 32)
        page.draw_rect(quarter, color=None, fill=(QUARTERS[row, column] / 255).tolist())
    for name, password in [("no-copying", ""), ("password", "secret")]:
        lock = {"encryption": pymupdf.PDF_ENCRYPT_AES_256, "owner_pw": "owner", "permissions": 0}
        path = Path(__file__).with_name(f"{name}.pdf")
        document.save(path, user_pw=password, garbage=4, clean=True, **lock)
