"""One file for each family of image encoders. They are imported only for a model that has one."""
