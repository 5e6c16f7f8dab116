"""Images as cameras, scanners and microscopes store them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from plait.errors import InputError
from plait.pipelines.data.media import decoding
from plait.pipelines.data.media.images import LoadImages

RAMP = np.tile(np.uint16([0, 21845, 43690, 65535]), (4, 1))
LEVELS = [0, 85, 170, 255]
PIXELS = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)


def saved(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiff(bits, black_is_zero, samples):
    """4 by 4 and grey, by the TIFF 6.0 specification."""
    tags = {256: 4, 257: 4, 258: bits, 259: 1, 262: black_is_zero, 273: 122, 277: 1, 278: 4, 279: len(samples)}  # fmt: skip
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + samples


def pgm(largest, magic=b"P5"):
    values = (RAMP / 65535 * largest).round().astype(">u2" if largest > 255 else "u1")
    body = values.tobytes() if magic == b"P5" else " ".join(map(str, values.flat)).encode() + b"\n"
    return b"%s\n# 7 comments\n4 4\n%d\n%s" % (magic, largest, body)


def colour_png(grey):
    """16 bits a channel, which Pillow cannot write."""
    lines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in grey)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(lines), b"IEND"]  # fmt: skip
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def frames(format):
    return saved(
        RAMP.astype(np.uint8), format, save_all=True, append_images=[Image.fromarray(PIXELS)]
    )


def decoded(file, channels=1, **config):
    media = LoadImages(path=".", size=4, channels=channels, **config).media()
    return decoding.decoded(file, media).transpose(1, 2, 0)


GREYS = {
    "16-bit PNG": (saved(RAMP), {}, LEVELS),
    "12-bit TIFF": (tiff(12, 1, bytes.fromhex("000555aaafff") * 4), {}, LEVELS),
    "16-bit WhiteIsZero": (tiff(16, 0, RAMP.tobytes()), {}, LEVELS[::-1]),
    "8-bit WhiteIsZero": (tiff(8, 0, bytes(LEVELS) * 4), {}, LEVELS[::-1]),
    "big-endian TIFF": (saved(RAMP.astype(">u2"), "TIFF"), {}, LEVELS),
    "16-bit PGM": (pgm(65535), {}, LEVELS),
    "12-bit PGM": (pgm(4095), {}, LEVELS),
    "12-bit PGM, whose header outranks white": (pgm(4095), {"white": 1023}, LEVELS),
    "plain 10-bit PGM": (pgm(1023, b"P2"), {}, LEVELS),
    "4-bit PGM": (pgm(15), {}, LEVELS),
    "1-bit PBM": (saved(RAMP > 30000, "PPM"), {}, [0, 0, 255, 255]),
    "16-bit colour": (colour_png(RAMP), {}, LEVELS),
    "8 bits in 16": (saved(RAMP >> 8), {"white": 255}, LEVELS),
    "12 bits in 16": (saved(RAMP >> 4), {"white": 4095}, LEVELS),
    "dark indeed": (saved(RAMP >> 4), {"white": 65535}, [0, 5, 11, 16]),
    "black": (saved(RAMP * 0), {}, [0] * 4),
    "float": (saved(np.float32(RAMP / 65535), "TIFF"), {"white": 1}, LEVELS),
    "16 bits, one shade clear": (saved(RAMP, transparency=21845), {}, [0, 255, 170, 255]),
    "grey and alpha": (saved(np.uint8(np.dstack([RAMP * 0, RAMP >> 8]))), {}, LEVELS[::-1]),
    "palette, one entry clear": (saved(Image.fromarray(RAMP.astype(np.uint8)).convert("P"), transparency=85), {}, [0, 255, 170, 255]),
    "first page": (frames("TIFF"), {"first_frame": True}, LEVELS),
}  # fmt: skip


@pytest.mark.parametrize("file, config, expected", GREYS.values(), ids=GREYS)
def test_shades_keep_their_levels(file, config, expected):
    for channels in (1, 3):
        assert (decoded(file, channels, **config) == np.array(expected)[:, None]).all()


REFUSED = {
    "8 bits in 16": (saved(RAMP >> 8), {}, r"no pixel above 255.*\n.*data\.white"),
    "12 bits in a TIFF's 16": (saved(RAMP >> 4, "TIFF"), {}, "no pixel above 4095"),
    "8 bits in colour's 16": (colour_png(RAMP >> 8), {}, "nearly black"),
    "colour with another white": (colour_png(RAMP >> 4), {"white": 4095}, "16-bit colour"),
    "above white": (saved(RAMP), {"white": 4095}, "outside 0 to 4095"),
    "negative": (saved(np.int32(RAMP) - 9, "TIFF"), {"white": 65535}, "from -9"),
    "NaN": (saved(np.full((4, 4), np.nan, np.float32), "TIFF"), {"white": 1}, "from nan"),
    "a stack": (frames("TIFF"), {}, "several frames"),
    "an animation": (frames("GIF"), {}, "several frames"),
    "half a PGM": (pgm(65535)[:-9], {}, "cannot be read"),
}


@pytest.mark.parametrize("file, config, match", REFUSED.values(), ids=REFUSED)
def test_what_would_be_misread_is_refused(file, config, match):
    with pytest.raises(InputError, match=match):
        decoded(file, **config)


def test_colour_spaces_become_rgb():
    inks = Image.frombytes("CMYK", (4, 4), np.dstack([255 - PIXELS, PIXELS[..., 0] * 0]).tobytes())
    assert (decoded(saved(inks, "TIFF"), 3) == PIXELS).all()
    cyan = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")
    assert decoded(cyan, 3)[0, 0].tolist() == [0, 255, 255]
    indexed = Image.frombytes("P", (4, 4), bytes(range(16)))
    indexed.putpalette(PIXELS.tobytes())
    assert (decoded(saved(indexed), 3) == PIXELS).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_lab_lightness_follows_the_cie_formula(channels):
    lightness = np.array([40, 85, 170, 255])
    planes = [Image.fromarray(np.uint8(np.resize(v, (4, 4)))) for v in (lightness, 128, 128)]
    luminance = ((lightness / 2.55 + 16) / 116) ** 3
    expected = 255 * (1.055 * luminance ** (1 / 2.4) - 0.055)
    found = decoded(saved(Image.merge("LAB", planes), "TIFF"), channels)
    assert abs(found - expected[:, None]).max() <= 1


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 16])
def test_every_orientation_comes_out_upright(format, bits):
    upright = PIXELS[..., 0]
    # EXIF says which side the first row is, and which the first column.
    turned = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    turned += [upright.T, upright[:, ::-1].T, upright[::-1, ::-1].T, upright[::-1].T]
    for orientation, stored in enumerate(turned, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(stored.astype(np.uint16) * 257 if bits == 16 else stored, format, exif=exif)
        assert (decoded(file)[..., 0] == upright).all(), orientation


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused():
    draw = np.random.default_rng(0)
    files = [file for file, _, _ in GREYS.values()]
    for file in [
        *files,
        *(saved(PIXELS, format) for format in ("JPEG", "WEBP", "BMP", "GIF")),
    ] * 20:
        damaged = bytearray(file)
        damaged[draw.integers(len(file))] = draw.integers(256)
        try:
            assert decoded(bytes(damaged)).shape == (4, 4, 1)
        except InputError:
            continue
