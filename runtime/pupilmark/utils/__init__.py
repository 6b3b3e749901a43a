"""File, path and text utilities that every stage shares. None of them handles images or models."""
