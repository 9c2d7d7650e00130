"""Trained weights on disk: tensor files, Hugging Face folders and saved runs."""
