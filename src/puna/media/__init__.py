"""Decoding and preprocessing of images for vision encoders. Pillow is imported only where it is used."""
