"""A network as a picture or a graph."""
