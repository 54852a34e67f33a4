"""What a model computes, as coarse operations on rows of float32, apart from any back end."""
