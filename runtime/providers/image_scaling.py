"""Scale an image down to what every provider accepts, since a session can switch providers."""

import warnings
from io import BytesIO

# Anthropic has the strictest limits: 2,000 pixels once a request has over 20 images, and 5 MB
# after base64 encoding.
MAX_SIDE_PX = 2000
MAX_BYTES = 5 * 2**20 * 3 // 4
MAX_INPUT_PIXELS = 100_000_000
_JPEG_QUALITIES = (85, 60, 30)


def scaled_to_fit(content: bytes) -> bytes:
    """Return the image unchanged if it fits. Raise ValueError if it cannot be made to fit."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(
                BytesIO(content), formats=("PNG", "JPEG", "GIF", "WEBP")
            )
    except Image.DecompressionBombError:
        raise ValueError("has over 100 million pixels") from None
    except (OSError, ValueError):
        if len(content) <= MAX_BYTES:
            return content  # The provider may read it. If not, only this image is left out.
        raise ValueError("is damaged") from None
    if max(image.size) <= MAX_SIDE_PX and len(content) <= MAX_BYTES:
        return content
    if image.width * image.height > MAX_INPUT_PIXELS:
        raise ValueError("has over 100 million pixels")
    is_photo = image.format in ("JPEG", "MPO")
    try:
        image.draft("RGB", (MAX_SIDE_PX, MAX_SIDE_PX))  # A JPEG can be decoded at a smaller size.
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Converting 16-bit grey directly would clip it to white.
            image = image.point(lambda value: value / 256)
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.thumbnail((MAX_SIDE_PX, MAX_SIDE_PX), Image.Resampling.LANCZOS)
    except (OSError, ValueError, SyntaxError):  # Pillow reports a broken PNG as a SyntaxError.
        raise ValueError("is damaged") from None
    encoded = BytesIO()
    if not is_photo:  # PNG keeps the text in a screenshot sharp.
        image.save(encoded, "PNG")
        if encoded.tell() <= MAX_BYTES:
            return encoded.getvalue()
    opaque = Image.new("RGB", image.size, "white")
    opaque.paste(image, mask=image if image.mode == "RGBA" else None)
    for quality in _JPEG_QUALITIES:
        opaque.save(encoded := BytesIO(), "JPEG", quality=quality)
        if encoded.tell() <= MAX_BYTES:
            break
    return encoded.getvalue()
