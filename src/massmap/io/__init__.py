"""File formats: tables, images, HEALPix maps, n(z) and node tables."""
