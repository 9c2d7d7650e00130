"""A regular package, since some wheels of pyarrow install one of this name."""
