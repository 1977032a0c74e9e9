"""Names the kinds of file that lensq does not read, by their first bytes."""

import re

from lensq.protocol.errors import JobError

READABLE = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, JPEG 2000, JPEG XL, PNM and PDF"
_HEAD_BYTES = 4096
_PROLOG = rb"(?i)(?:\xef\xbb\xbf)?(?:\s|<\?.*?\?>|<!--.*?-->)*+"
_SIGNATURES = {  # the first match counts
    "an SVG drawing": _PROLOG + rb"<(?:!doctype\s+)?(?:svg:)?svg\b",
    "an HTML page": _PROLOG + rb"<(?:!doctype\s+html|html|head|body|title|meta|script|h1)\b",
    "an XML document": rb"(?:\xef\xbb\xbf)?\s*<\?xml",
    "a JSON document": rb'\s*(?:\[\s*)?\{\s*"',
    "a Photoshop document (PSD)": rb"8BPS",
    "a GIMP document (XCF)": rb"gimp xcf",
    "a PostScript or EPS file": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a DjVu document": rb"AT&TFORM",
    "a DICOM image": rb".{128}DICM",
    "an OpenEXR image": rb"v/1\x01",
    "a Radiance HDR image": rb"#\?(?:RADIANCE|RGBE)",
    "a JPEG XR image": rb"II\xbc",
    "a PAM image": rb"P7\s",
    "a camera's raw image": rb"....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0|FOVb",
    "an audio file": rb"....ftypM4[AB] |RIFF....WAVE|ID3[\2-\4]|fLaC|OggS.{24}(?:\x01vorbis|Opus)",
    "a QuickTime video": rb"....(?:ftypqt  |moov|mdat)|\0\0\0\x08wide",
    "a 3GP video": rb"....ftyp3g",
    "an MP4 video": rb"....(?:ftyp(?!avi[fs]|mif|msf)|styp|moof)",
    "a WebM video": rb"\x1aE\xdf\xa3.{,64}webm",
    "a Matroska video": rb"\x1aE\xdf\xa3",
    "an AVI video": rb"RIFF....AVI ",
    "a Windows Media video": rb"0&\xb2u\x8ef\xcf\x11",
    "a Flash video": rb"FLV\x01",
    "an Ogg video": rb"OggS",
    "an MXF video": rb"\x06\x0e\+4\x02\x05\x01\x01",
    "a RealMedia video": rb"\.RMF",
    "an MPEG video": rb"\0\0\x01[\xb3\xba]|(?:G.{187}){3}G|(?:....G.{187}){3}",
    "an Office document": rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(?:\[Content_Types|_rels/|docProps/)",
    "a ZIP archive": rb"PK\x03\x04",
    "a gzip archive": rb"\x1f\x8b",
}


def refusal(data: bytes) -> JobError:
    """For a file that no decoder knows."""
    head = data[:_HEAD_BYTES]
    names = (name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    kind = next(names, "not an image, or its header is damaged") if data else "empty"
    return JobError("unsupported_image", f"the file is {kind}; lensq reads {READABLE}")
