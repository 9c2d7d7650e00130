"""Tokenised documents with random access, wherever they are kept."""
