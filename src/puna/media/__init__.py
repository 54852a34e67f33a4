"""Images: from a file as people have it to the rows that an encoder reads. Pillow is imported only where it is used."""
