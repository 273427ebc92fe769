"""Images: where they come from, their limits, and their pixels."""

from outrider.media.image import Image
from outrider.media.sources import is_data_url, is_image_source, read_data_url, read_image

__all__ = ["Image", "is_data_url", "is_image_source", "read_data_url", "read_image"]
